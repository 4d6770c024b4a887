"""BERT and RoBERTa on the tuned path: inputs lie end to end, and no result depends on the others."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from config.errors import StartupError
from engine.embedding.body import Input
from engine.kernels.interface import Activation, Backend, Linear, Norm
from engine.kernels.scratch_cache import ScratchCache, whole_attention
from engine.kernels.weight import packable
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.encoder_spec import Bert, EncoderSpec

_TABLE = "embeddings.word_embeddings.weight"


class _Layer(NamedTuple):
    qkv: Linear
    output: Linear
    attention_norm: tuple[Norm, torch.Tensor]
    up: Linear
    down: Linear
    mlp_norm: tuple[Norm, torch.Tensor]


class BertBody:
    def __init__(self, spec: EncoderSpec, bert: Bert, backend: Backend) -> None:
        self.progress = 0
        self._backend, self._bert, self._checkpoint = backend, bert, Safetensors(Path(spec.folder))
        self._prefix = (self._checkpoint.find(_TABLE) or _TABLE).removesuffix(_TABLE)
        hidden, inner, size = spec.hidden_size, spec.intermediate_size, spec.hidden_size // spec.heads
        self._words = backend.linear(self._tensor(_TABLE, spec.vocab_size, hidden))
        self._positions = self._floats("embeddings.position_embeddings.weight", bert.positions, hidden)
        self._types = self._floats("embeddings.token_type_embeddings.weight", bert.token_types, hidden)
        self._first_norm = self._norm("embeddings", hidden)
        self._layers = [
            _Layer(
                self._linear([f"{at}.attention.self.{role}" for role in ("query", "key", "value")], hidden, hidden),
                self._linear([f"{at}.attention.output.dense"], hidden, hidden),
                self._norm(f"{at}.attention.output", hidden),
                self._linear([f"{at}.intermediate.dense"], inner, hidden, bert.activation),
                self._linear([f"{at}.output.dense"], hidden, inner),
                self._norm(f"{at}.output", hidden),
            )
            for at in (f"encoder.layer.{index}" for index in range(bert.layers))
        ]
        narrow = self._tensor(_TABLE, spec.vocab_size, hidden).itemsize == 2
        dtype = torch.bfloat16 if narrow and backend.word_attention and size % 16 == 0 else torch.float32
        self._attention = whole_attention(spec.heads, spec.heads, size, size**-0.5, dtype)
        self._cache = ScratchCache(2 * hidden * dtype.itemsize)

    def hidden(self, inputs: list[Input], only: int | None) -> list[torch.Tensor]:
        backend, lengths = self._backend, [len(each.tokens) for each in inputs]
        batch = self._cache.batch([each.tokens for each in inputs], both_ways=True)
        types = np.concatenate([np.arange(n) >= (each.second or n) for each, n in zip(inputs, lengths, strict=True)])
        x = self._words.embed(batch.tokens)
        x += self._types[torch.from_numpy(types).long()]
        x += self._positions[torch.from_numpy(np.concatenate([self._positions_of(each.tokens) for each in inputs]))]
        x = backend.layer_norm(x, *self._first_norm)
        for layer in self._layers:
            qkv = layer.qkv(x)
            backend.rope_and_store(qkv, None, self._attention, batch)
            if only is not None and layer is self._layers[-1]:  # the other rows have left their keys and values
                rows = [first + only % n for first, n in zip(batch.first_rows, lengths, strict=False)]
                x, qkv, batch, lengths = x[rows], qkv[rows], batch.only(rows), [1] * len(rows)
            layer.output(backend.attention(qkv, self._attention, batch), add_to=x)
            x = backend.layer_norm(x, *layer.attention_norm)
            x = backend.layer_norm(layer.down(layer.up(x), add_to=x), *layer.mlp_norm)
            self.progress += 1
        return list(torch.split(x, lengths))

    def _positions_of(self, tokens: list[int]) -> np.ndarray:
        if (padding := self._bert.padding_id) is None:
            return np.arange(len(tokens))
        counted = np.array(tokens) != padding
        return np.asarray(counted.cumsum() * counted + padding)

    def _tensor(self, name: str, *shape: int) -> torch.Tensor:
        """The oldest checkpoints call a norm's weights gamma and beta."""
        older = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        for each in (self._prefix + name, self._prefix + older):
            if each in self._checkpoint:
                return self._checkpoint.floats(each, *shape)
        raise StartupError(f"its checkpoint has no tensor named {name}.")

    def _floats(self, name: str, *shape: int) -> torch.Tensor:
        return self._tensor(name, *shape).to(torch.float32, copy=True)

    def _norm(self, module: str, size: int) -> tuple[Norm, torch.Tensor]:
        weight, bias = (self._floats(f"{module}.LayerNorm.{name}", size) for name in ("weight", "bias"))
        return Norm(weight, self._bert.norm_eps), bias

    def _linear(self, modules: list[str], rows: int, columns: int, activation: Activation | None = None) -> Linear:
        parts = [self._tensor(f"{module}.weight", rows, columns) for module in modules]
        bias = torch.cat([self._floats(f"{module}.bias", rows) for module in modules])
        return self._backend.linear(packable([*parts], parts[0].dtype, False), bias, activation)
