"""Runs a flat batch through transformers' DeepSeek V4."""

from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface

from cache.layout import Places
from engine.kernels.batch import Batch
from engine.kernels.interface import Backend
from engine.models.draft_head_rows import HiddenRows
from engine.models.generic.building import load_pretrained, parse_config
from engine.models.generic.deepseek.attention import Attention
from engine.models.generic.deepseek.draft_head import DeepseekHead, append_block
from engine.models.generic.packing import pack
from engine.models.layers.compressed_attention import CompressedAttention
from engine.models.precision import Precision
from engine.models.rope import pin_long_rope
from engine.models.spec import ModelSpec

_IMPLEMENTATION = "octavo_compressed"


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, *_: Any, batch: Batch, **__: Any
) -> tuple[torch.Tensor, None]:
    return module.paged(query[0].transpose(0, 1), key[0, 0], batch)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class DeepseekModel:
    def __init__(
        self, spec: ModelSpec, folder: Path, precision: Precision, context: int, places: Places, backend: Backend
    ) -> None:
        assert spec.generic is not None
        config, dtype = parse_config(spec.generic.config, None), getattr(torch, precision.dtype)
        pin_long_rope(config, context)
        head = spec.head_in_use
        self._model, readers = load_pretrained(config, folder, dtype, None, append_block(config) if head else None)
        pack(self._model, dtype, backend, precision.bits, precision.vocabulary_bits, readers)
        self._model.config._attn_implementation = _IMPLEMENTATION
        unclaimed, blocks = iter(places), self._model.model.layers
        for block, layer in zip(blocks, spec.attentions, strict=False):
            assert isinstance(layer, CompressedAttention)
            block.self_attn.paged = Attention(block.self_attn, layer, unclaimed, precision, backend)
        self.draft_head: DeepseekHead | None = None
        self._streams: list[torch.Tensor] = []  # of the last batch, before they were collapsed
        if head:
            assert isinstance(head.mixer, CompressedAttention)
            block = blocks.pop(-1)
            block.self_attn.paged = Attention(block.self_attn, head.mixer, unclaimed, precision, backend, first=1)
            rows = HiddenRows(*next(unclaimed), spec.streams * spec.hidden_size)
            self.draft_head = DeepseekHead(self._model, block, rows, folder, precision, backend)
            self._model.model.hc_head.register_forward_pre_hook(lambda _, inputs: self._streams.extend(inputs))

    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        hidden: torch.Tensor = self._model.model(
            input_ids=batch.tokens[None].long(),  # which also choose the experts of the first layers
            position_ids=batch.positions[None].long(),
            attention_mask={"sliding_attention": None},  # so that transformers builds none
            use_cache=False,
            batch=batch,
        ).last_hidden_state[0]
        if self.draft_head:
            self.draft_head.fill(batch, self._streams.pop())
        return hidden[rows] if len(rows) < len(hidden) else hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model.lm_head(hidden)
        return logits
