"""The tuned decoder."""

from dataclasses import dataclass
from pathlib import Path

import torch

from cache.layout import LayerKind, LayerPlace
from engine.kernels.batch import Batch
from engine.kernels.interface import AttentionLayer, Backend, Linear, Norm
from engine.models.checkpoint import Checkpoint
from engine.models.rope import frequencies
from engine.models.spec import DType, ModelSpec, Rope


@dataclass(frozen=True, slots=True)
class Block:
    rope: Rope
    attention: AttentionLayer
    mixer_norm: Norm
    mixer_in: Linear
    mixer_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        folder: Path,
        dtype: DType,
        context: int,
        layers: list[tuple[LayerKind, LayerPlace]],
        backend: Backend,
    ) -> None:
        checkpoint, kind, hidden = Checkpoint(folder), getattr(torch, dtype), spec.hidden_size
        queries, keys, inner = spec.heads * spec.head_size, spec.kv_heads * spec.head_size, spec.intermediate_size

        def weight(name: str, *shape: int) -> torch.Tensor:
            return checkpoint.read(name + ".weight", *shape).to(kind)

        def norm(name: str) -> Norm:
            return Norm(checkpoint.read(name + ".weight", hidden).to(torch.float32, copy=True), spec.norm_eps)

        def block(index: int) -> Block:
            at = f"model.layers.{index}."
            qkv = [weight(f"{at}self_attn.{x}_proj", size, hidden) for x, size in zip("qkv", (queries, keys, keys))]
            gate_up = [weight(f"{at}mlp.{x}_proj", inner, hidden) for x in ("gate", "up")]
            scale = spec.head_size**-0.5
            return Block(
                spec.layers[index].rope,
                AttentionLayer(spec.heads, spec.kv_heads, spec.head_size, scale, kind, layers[index][1]),
                norm(at + "input_layernorm"),
                backend.linear(torch.cat(qkv)),
                backend.linear(weight(at + "self_attn.o_proj", hidden, queries)),
                norm(at + "post_attention_layernorm"),
                backend.linear(torch.cat(gate_up), gate="silu"),
                backend.linear(weight(at + "mlp.down_proj", hidden, inner)),
            )

        self._backend = backend
        self._ropes = {rope: frequencies(rope, folder, context) for rope in {layer.rope for layer in spec.layers}}
        self._embeddings = backend.linear(weight("model.embed_tokens", spec.vocab_size, hidden))
        self._head = self._embeddings if spec.tied_head else backend.linear(weight("lm_head", spec.vocab_size, hidden))
        self._final_norm = norm("model.norm")
        self._blocks = [block(index) for index in range(len(spec.layers))]

    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        backend = self._backend
        rotations = {rope: backend.rotation(batch.positions, *values) for rope, values in self._ropes.items()}
        x = self._embeddings.embed(batch.tokens)
        for block in self._blocks:
            qkv = block.mixer_in(x, block.mixer_norm)
            backend.rope_and_store(qkv, rotations[block.rope], block.attention, batch)
            mixed = backend.attention(qkv, block.attention, batch)
            if block is self._blocks[-1] and len(rows) < len(x):  # the other rows have left their mark in the cache
                x, mixed = x[rows], mixed[rows]
            block.mixer_out(mixed, add_to=x)
            block.mlp_out(block.mlp_in(x, block.mlp_norm), add_to=x)
        return x

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden, self._final_norm)
