"""Turns a tuned family's checkpoint into the packed parts that the decoder runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from cache.layout import LayerKind, LayerPlace, RollingKind
from engine.kernels.interface import Activation, AttentionLayer, Backend, ConvLayer, Linear, Norm
from engine.models.checkpoints.safetensors import Checkpoint
from engine.models.precision import Precision
from engine.models.spec import ModelSpec

_EMBEDDINGS = "embed_tokens.weight"


@dataclass(frozen=True, slots=True)
class Block:
    mixer: AttentionLayer | ConvLayer
    mixer_norm: Norm
    mixer_in: Linear
    mixer_out: Linear
    mixer_post_norm: Norm | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    mlp_post_norm: Norm | None


class Weights:
    def __init__(self, spec: ModelSpec, folder: Path, precision: Precision, backend: Backend) -> None:
        self._spec = spec
        self._dtype: torch.dtype = getattr(torch, precision.dtype)
        self._precision = precision
        self._backend = backend
        self._checkpoint = Checkpoint(folder)
        self._prefix = (self._checkpoint.find(_EMBEDDINGS) or f"model.{_EMBEDDINGS}").removesuffix(_EMBEDDINGS)

    def embeddings_and_head(self) -> tuple[Linear, Linear]:
        """As in transformers, a stored head that differs from the embeddings wins over a config that ties them."""
        shape = self._spec.vocab_size, self._spec.hidden_size
        table = self._checkpoint.read(self._prefix + _EMBEDDINGS, *shape)
        embeddings = self._backend.linear(table.to(self._dtype), bits=self._precision.vocabulary_bits)
        name = self._checkpoint.find("lm_head.weight")
        if self._spec.tied_head and name is None:
            return embeddings, embeddings
        head = self._checkpoint.read(name or "lm_head.weight", *shape)
        if self._spec.tied_head and torch.equal(head, table):
            return embeddings, embeddings
        return embeddings, self._backend.linear(head.to(self._dtype), bits=self._precision.vocabulary_bits)

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self._floats(name + ".weight", size or self._spec.hidden_size)
        return Norm(weight + self._spec.norm_offset, self._spec.norm_eps)

    def block(self, index: int, kind: LayerKind, place: LayerPlace) -> Block:
        spec, names, at = self._spec, self._spec.names, f"layers.{index}."
        hidden, inner = spec.hidden_size, spec.intermediate_size
        mixer, mixer_in, mixer_out = (
            self._convolution(at, kind, place)
            if isinstance(kind, RollingKind)
            else self._attention(at, spec.layers[index].window, place)
        )
        mixer_post_norm, mlp_post_norm = self._norms(at, names.post_norms, hidden)
        up_bits, down_bits = self._precision.mlp_bits(index, len(spec.layers))
        activation = cast(Activation, spec.activation)
        return Block(
            mixer,
            self.norm(at + names.mixer_norm),
            mixer_in,
            mixer_out,
            mixer_post_norm,
            self.norm(at + names.mlp_norm),
            self._linear(at, names.gate_up, [inner, inner], hidden, spec.mlp_bias, activation, up_bits),
            self._linear(at, (names.down,), [hidden], inner, spec.mlp_bias, bits=down_bits),
            mlp_post_norm,
        )

    def _attention(self, at: str, window: int | None, place: LayerPlace) -> tuple[AttentionLayer, Linear, Linear]:
        spec, names, size = self._spec, self._spec.names, self._spec.head_size
        queries, keys, scale = spec.heads * size, spec.kv_heads * size, spec.attention_scale or size**-0.5
        cache = getattr(torch, self._precision.cache_dtype)
        query_norm, key_norm = self._norms(at, names.head_norms, size)
        return (
            AttentionLayer(spec.heads, spec.kv_heads, size, scale, cache, place, window, None, query_norm, key_norm),
            self._linear(at, names.qkv, [queries, keys, keys], spec.hidden_size, spec.qkv_bias, for_attention=True),
            self._linear(at, (names.attention_out,), [spec.hidden_size], queries, spec.attention_out_bias),
        )

    def _convolution(self, at: str, kind: RollingKind, place: LayerPlace) -> tuple[ConvLayer, Linear, Linear]:
        hidden, biased = self._spec.hidden_size, self._spec.conv_bias
        taps = self._floats(at + "conv.conv.weight", hidden, 1, kind.history + 1)[:, 0].T.contiguous()
        return (
            ConvLayer(taps, self._floats(at + "conv.conv.bias", hidden) if biased else None, kind, place),
            self._linear(at, ("conv.in_proj",), [3 * hidden], hidden, biased),
            self._linear(at, ("conv.out_proj",), [hidden], hidden, biased),
        )

    def _linear(
        self,
        at: str,
        names: tuple[str, ...],
        outputs: list[int],
        inputs: int,
        biased: bool,
        gate: Activation | None = None,
        bits: int | None = None,
        for_attention: bool = False,
    ) -> Linear:
        """One matrix of several parts, which the checkpoint holds apart or fused."""
        parts = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
        weights = [self._checkpoint.read(f"{self._prefix}{at}{n}.weight", size, inputs) for n, size in parts]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        bias = torch.cat([self._floats(f"{at}{n}.bias", size) for n, size in parts]) if biased else None
        return self._backend.linear(weight.to(self._dtype), bias, gate, bits or self._precision.bits, for_attention)

    def _norms(self, at: str, names: tuple[str, str] | None, size: int) -> tuple[Norm | None, Norm | None]:
        return (self.norm(at + names[0], size), self.norm(at + names[1], size)) if names else (None, None)

    def _floats(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._checkpoint.read(self._prefix + name, *shape)
        return tensor.to(self._backend.torch_device, torch.float32, copy=True)
