"""Reads the tensors that a tuned model's layers declare, and has the back end pack them."""

from functools import partial
from typing import cast

import torch

from cache.layout import LayerPlace, Places
from engine.kernels.interface import Backend, Linear, Norm, Projection
from engine.kernels.weight import Weight, packable, reordered
from engine.models.adapters.projection import AdaptedProjection, read_factors, role_order
from engine.models.checkpoints.reader import Checkpoint
from engine.models.layers.kind import Floats, Matrix, Tensors
from engine.models.precision import Precision
from engine.models.spec import ModelSpec


class Weights:
    """The `Loader` of whichever layer `move_to` named last, and at first of the model's own tensors."""

    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint, precision: Precision, places: Places, backend: Backend
    ) -> None:
        self.backend, self.places = backend, iter(places)
        self.cache_dtype: torch.dtype = getattr(torch, precision.cache_dtype)
        self._spec, self._checkpoint, self._precision = spec, checkpoint, precision
        self._table, self._head = f"{spec.stems.embeddings}.weight", f"{spec.stems.head}.weight"
        self._prefix = (checkpoint.find(self._table) or f"model.{self._table}").removesuffix(self._table)
        self._layer, self._at = 0, self._prefix
        self._tensors: Tensors = spec.own_tensors()
        self._adapters, self._adapted_layer = spec.adapters, cast(int | None, None)
        self._taken: dict[int, LayerPlace] = {}

    def move_to(self, layer: int) -> None:
        self._layer, self._at = layer, f"{self._prefix}{self._spec.stems.layers}.{layer}."
        self._tensors, self._adapted_layer = self._spec.layers[layer].tensors(self._spec.hidden_size), layer

    def move_to_draft_head(self, at: str, tensors: Tensors) -> None:
        """One of its modules, which lie outside the layers' prefix and are quantized like a middle layer."""
        norm = next(tensor.name(self._spec.names) for tensor in tensors.values() if isinstance(tensor, Floats))
        self._layer, self._tensors, self._adapters = len(self._spec.layers) // 2, tensors, ()
        self._at = (self._checkpoint.find(at + norm) or at + norm).removesuffix(norm)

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

    def place(self, source: int | None = None) -> LayerPlace:
        self._taken[self._layer] = next(self.places)[1] if source is None else self._taken[source]
        return self._taken[self._layer]

    def matrix(self, key: str) -> Projection:
        declared, names = self._declared(key)
        mixer = self._spec.layers[self._layer].mixer
        factors = [read_factors(adapter, self._adapted_layer, key, declared, mixer) for adapter in self._adapters]
        if not any(factors):
            return self._linear(declared, names)
        shape = declared.columns, sum(declared.rows.values())
        low_rank = self.backend.low_rank(factors, *shape, getattr(torch, self._precision.dtype))
        return AdaptedProjection(
            self.backend, self._linear(declared._replace(gate=None), names), low_rank, declared.gate
        )

    def table(self, key: str) -> Linear:
        return self._linear(*self._declared(key))

    def stack(self, key: str) -> list[Linear]:
        return self._stack(*self._declared(key))

    def cut(self, key: str, rows: int) -> tuple[list[Linear], list[Linear]]:
        declared, names = self._declared(key)
        [(module, sizes)] = declared.stored(names)
        if not self._tensor(module) and self._tensor(names["key_up"]):  # MLX has cut it already
            shapes = (
                ({"key_up": declared.columns}, rows),
                ({"value_up": sizes[0] // declared.heads - rows}, declared.columns),
            )
            keys, values = (self._stack(Matrix(*shape, use="heads", experts=declared.heads), names) for shape in shapes)
            return keys, values
        stored = self._checkpoint.matrix(f"{self._at}{module}.weight", sum(sizes), declared.columns)
        whole = packable([stored], getattr(torch, self._precision.dtype), keeps_quantized=False)
        assert isinstance(whole, torch.Tensor)
        pack = partial(self.backend.linear, bits=self._bits(declared))
        heads = whole.chunk(declared.heads)
        return [pack(head[:rows].T.contiguous()) for head in heads], [pack(head[rows:]) for head in heads]

    def float_matrix(self, *keys: str, bias: str = "") -> Linear:
        weight = torch.cat([rows for rows in map(self.floats, keys) if rows is not None])
        return self.backend.linear(weight, self.floats(bias))

    def floats(self, key: str) -> torch.Tensor | None:
        if not isinstance(declared := self._tensors.get(key), Floats):
            return None
        return self._read(declared.name(self._spec.names_of(declared.role, self._tensor)), *declared.shape)

    def norm(self, key: str) -> Norm | None:
        weight, offset = self.floats(key), 0.0 if self._checkpoint.has_norm_offsets else self._spec.norm_offset
        return None if weight is None else Norm(weight + offset, self._spec.norm_eps)

    def _declared(self, key: str) -> tuple[Matrix, dict[str, str]]:
        """With the names that this checkpoint has for it."""
        declared = self._tensors[key]
        assert isinstance(declared, Matrix)
        return declared, self._spec.names_of(next(iter(declared.rows)), self._tensor)

    def _tensor(self, module: str) -> str | None:
        """A stack of experts may be a tensor of its own, and no module's weight."""
        return next(
            (name for name in (f"{self._at}{module}.weight", self._at + module) if name in self._checkpoint), None
        )

    def _stack(self, declared: Matrix, names: dict[str, str]) -> list[Linear]:
        return [self._linear(declared, names, expert) for expert in range(declared.experts)]

    def _linear(self, declared: Matrix, names: dict[str, str], expert: int | None = None) -> Linear:
        parts, biases = [], []
        for name, sizes in declared.stored(names):
            stacked = None if expert is None or "{}" in name else (expert, declared.experts)
            module, rows = name.format(expert), sum(sizes)
            tensor = self._tensor(module) or f"{self._at}{module}.weight"
            bare = tensor == self._at + module  # a tensor of its own, beside which its bias is another
            transposed = bare and name in self._spec.transposed
            parts.append(self._checkpoint.matrix(tensor, rows, declared.columns, stacked, transposed))
            if declared.bias:
                biases.append(
                    self._read(module + ("_bias" if bare else ".bias"), *([stacked[1], rows] if stacked else [rows]))
                )
                biases[-1] = biases[-1][expert] if stacked else biases[-1]
            if name in self._spec.interleaved:
                order = role_order(sizes, declared.heads)
                parts[-1] = reordered(parts[-1], order)
                biases[-1:] = [bias[order] for bias in biases[-1:]]
        bias, for_attention = torch.cat(biases) if biases else None, declared.use == "attention_input"
        return self.backend.linear(self._packable(parts), bias, declared.gate, self._bits(declared), for_attention)

    def _bits(self, declared: Matrix) -> int | None:
        return self._precision.layer_bits(declared.use, self._layer, len(self._spec.layers))

    def _packable(self, parts: list[Weight]) -> Weight | list[Weight]:
        dtype, keeps = getattr(torch, self._precision.dtype), self.backend.abilities.keeps_quantized
        as_stored = keeps and self._checkpoint.mixes_floats and self._precision.dtype == self._spec.dtype != "float32"
        if as_stored and any(isinstance(part, torch.Tensor) and part.dtype != dtype for part in parts):
            return parts
        return packable(parts, dtype, keeps)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        return self._checkpoint.floats(self._at + name, *shape).to(self.backend.torch_device, torch.float32, copy=True)
