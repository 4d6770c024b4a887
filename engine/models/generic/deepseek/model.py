"""Runs a flat batch through DeepSeek V4."""

from pathlib import Path

import torch

from cache.layout import Places
from engine.kernels.batch import Batch
from engine.kernels.interface import Backend, Linear
from engine.models.draft_head_rows import HiddenRows
from engine.models.generic.building import load_pretrained, parse_config
from engine.models.generic.deepseek.attention import Attention, norm_of, rotations_of
from engine.models.generic.deepseek.block import Block, stream_mixer
from engine.models.generic.deepseek.draft_head import DeepseekHead, append_block
from engine.models.generic.packing import pack
from engine.models.layers.compressed_attention import CompressedAttention
from engine.models.precision import Precision
from engine.models.rope import pin_long_rope
from engine.models.spec import ModelSpec


class DeepseekModel:
    def __init__(
        self, spec: ModelSpec, folder: Path, precision: Precision, context: int, places: Places, backend: Backend
    ) -> None:
        assert spec.generic is not None
        config, dtype = parse_config(spec.generic.config, None), getattr(torch, precision.dtype)
        pin_long_rope(config, context)
        head = spec.head_in_use
        model, readers = load_pretrained(config, folder, dtype, None, append_block(config) if head else None)
        pack(model, dtype, backend, precision.bits, precision.vocabulary_bits, readers)
        body, unclaimed = model.model, iter(places)
        self._backend, self._streams, self._rotary = backend, spec.streams, body.rotary_emb
        self._embeddings: Linear = body.embed_tokens.packed
        self._head: Linear = model.lm_head.packed
        self._reader = stream_mixer(config, backend, body.hc_head.hc_fn, body.hc_head.hc_scale, body.hc_head.hc_base)
        self._norm = norm_of(body.norm)
        self._blocks: list[Block] = []
        for module, layer in zip(body.layers, [*spec.layers, *filter(None, [head])], strict=True):
            assert isinstance(layer.mixer, CompressedAttention)
            attention = Attention(module.self_attn, self._rotary, layer.mixer, unclaimed, precision, backend)
            self._blocks.append(Block(module, attention, config, backend))
        self.draft_head: DeepseekHead | None = None
        if head:
            rows = HiddenRows(*next(unclaimed), spec.streams * spec.hidden_size)
            self.draft_head = DeepseekHead(model, self._blocks.pop(), rows, folder, precision, backend)

    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        rotations = rotations_of(batch, self._rotary, self._backend)
        streams = self._embeddings.embed(batch.tokens).repeat(1, self._streams)
        for block in self._blocks:
            streams = block(streams, batch, rotations)
        if self.draft_head:
            self.draft_head.fill(batch, streams, rotations)
        return self._reader.collapse(streams[rows] if len(rows) < len(streams) else streams)[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden, self._norm)
