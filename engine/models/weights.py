"""Reads the tensors that a tuned model's layers declare, and has the back end pack them."""

from itertools import groupby

import torch

from cache.layout import Places
from engine.kernels.interface import Backend, Linear, Norm
from engine.kernels.weight import Weight, packable
from engine.models.checkpoints.reader import Checkpoint
from engine.models.layers.kind import Floats, Matrix, Tensors
from engine.models.precision import Precision
from engine.models.spec import ModelSpec


class Weights:
    """The `Loader` of whichever layer `move_to` named last, and at first of the final norm."""

    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint, precision: Precision, places: Places, backend: Backend
    ) -> None:
        self.backend, self.places = backend, iter(places)
        self.cache_dtype: torch.dtype = getattr(torch, precision.cache_dtype)
        self._spec, self._checkpoint, self._precision = spec, checkpoint, precision
        self._table, self._head = f"{spec.stems.embeddings}.weight", f"{spec.stems.head}.weight"
        self._prefix = (checkpoint.find(self._table) or f"model.{self._table}").removesuffix(self._table)
        self._layer, self._at = 0, self._prefix
        self._tensors: Tensors = {"final_norm": Floats("final_norm", (spec.hidden_size,))}

    def move_to(self, layer: int) -> None:
        self._layer, self._at = layer, f"{self._prefix}{self._spec.stems.layers}.{layer}."
        self._tensors = self._spec.layers[layer].tensors(self._spec.hidden_size)

    def embeddings_and_head(self) -> tuple[Linear, Linear]:
        """As in transformers, a stored head that differs from the embeddings wins over a config that ties them."""
        shape, bits = (self._spec.vocab_size, self._spec.hidden_size), self._precision.vocabulary_bits
        table = self._checkpoint.matrix(self._prefix + self._table, *shape)
        embeddings = self.backend.linear(self._packable([table]), bits=bits)
        name = self._checkpoint.find(self._head)
        if self._spec.tied_head and name is None:
            return embeddings, embeddings
        head = self._checkpoint.matrix(name or self._head, *shape)
        if (
            self._spec.tied_head
            and isinstance(head, torch.Tensor)
            and isinstance(table, torch.Tensor)
            and torch.equal(head, table)
        ):
            return embeddings, embeddings
        return embeddings, self.backend.linear(self._packable([head]), bits=bits)

    def matrix(self, key: str) -> Linear:
        declared, names = self._tensors[key], self._spec.names
        assert isinstance(declared, Matrix)
        stored = [(name, sum(map(declared.rows.__getitem__, own))) for name, own in groupby(declared.rows, names.get)]
        parts = [self._checkpoint.matrix(f"{self._at}{name}.weight", rows, declared.columns) for name, rows in stored]
        bias = torch.cat([self._read(f"{name}.bias", rows) for name, rows in stored]) if declared.bias else None
        bits = self._precision.layer_bits(declared.use, self._layer, len(self._spec.layers))
        return self.backend.linear(self._packable(parts), bias, declared.gate, bits, declared.use == "attention_input")

    def floats(self, key: str) -> torch.Tensor | None:
        if not isinstance(declared := self._tensors.get(key), Floats):
            return None
        return self._read(f"{self._spec.names[declared.role]}.{declared.ending}", *declared.shape)

    def norm(self, key: str) -> Norm | None:
        weight = self.floats(key)
        return None if weight is None else Norm(weight + self._spec.norm_offset, self._spec.norm_eps)

    def _packable(self, parts: list[Weight]) -> Weight | list[Weight]:
        return packable(parts, getattr(torch, self._precision.dtype), self.backend.abilities.keeps_quantized)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        return self._checkpoint.floats(self._at + name, *shape).to(self.backend.torch_device, torch.float32, copy=True)
