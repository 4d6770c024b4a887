"""Pools a layer's inputs into compressed rows, and chooses the rows that a query sees.

The tail in the rolling window holds values and gates as they were projected. A finished row holds attention's key, and
then the indexer's if the layer has one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from cache.layout import CompressedKind, LayerKind, LayerPlace, RollingKind
from engine.kernels.batch import Batch, Span
from engine.kernels.reference.rolling import roll
from engine.kernels.reference.rows import PagedRows, decode, encode
from engine.models.layers.compressed_attention import Compression
from engine.models.precision import Precision


class Compressor:
    def __init__(
        self, module: Any, shape: Compression, places: Iterator[tuple[LayerKind, LayerPlace]], precision: Precision
    ) -> None:
        (tail, tail_place), (rows, rows_place) = next(places), next(places)
        assert isinstance(tail, RollingKind) and isinstance(rows, CompressedKind)
        self._shape = shape
        self._tail = tail, tail_place
        self._rows = PagedRows(rows_place, rows.block_rows, rows.row_bytes)
        self._dtype: torch.dtype = getattr(torch, precision.cache_dtype)
        self._key_bytes = precision.head_bytes(shape.sizes[0])
        self._indexer = module.indexer
        self._poolers = [module] if module.indexer is None else [module, module.indexer]

    def advance(self, hidden: torch.Tensor, batch: Batch) -> None:
        """Adds the batch's inputs to each tail, and writes the row of every group that they finish."""
        rate, groups = self._shape.rate, self._shape.groups
        raw = torch.cat([linear(hidden) for each in self._poolers for linear in (each.kv_proj, each.gate_proj)], dim=1)
        finishing: list[tuple[Span, range]] = []
        inputs = []
        for span, (base, run) in zip(batch.spans, roll(raw, *self._tail, batch), strict=True):
            if rows := range(span.start // rate, (span.start + len(span.tokens)) // rate):
                since = (rows.start + 1 - groups) * rate  # negative for the first row, which gives those no weight
                needed = functional.pad(run[max(0, since) - base : rows.stop * rate - base], (0, 0, max(0, -since), 0))
                inputs.append(needed.unfold(0, groups * rate, rate).mT)
                finishing.append((span, rows))
        if not finishing:
            return
        positions = torch.tensor([row * rate for _, rows in finishing for row in rows])
        parts = torch.split(torch.cat(inputs), [2 * groups * size for size in self._shape.sizes], dim=2)
        pooled = [self._pool(each, part, positions) for each, part in zip(self._poolers, parts, strict=True)]
        encoded = torch.cat([encode(vectors, self._dtype) for vectors in pooled], dim=1)
        for (span, rows), data in zip(finishing, torch.split(encoded, [len(r) for _, r in finishing]), strict=True):
            self._rows.write(batch, span, rows.start, data)

    def finished(self, batch: Batch, span: Span) -> torch.Tensor | None:
        """The bytes of the sequence's rows. Any that rejected drafts left behind lie beyond them."""
        count = (span.start + len(span.tokens)) // self._shape.rate
        return self._rows.read(batch, span, 0, count) if count else None

    def index_queries(self, hidden: torch.Tensor, latents: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, ...]:
        """What `choose` needs to know of each row of the batch."""
        if self._indexer is None:
            return ()
        queries = self._indexer.q_b_proj(latents).view(len(latents), self._shape.index_heads, -1)
        return _rotated(self._indexer, queries, batch.positions), hidden

    def choose(
        self, finished: torch.Tensor, positions: torch.Tensor, asking: list[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys that the queries at `positions` [queries, 1] see between them, and which query sees which."""
        visible = torch.arange(len(finished)) < (positions + 1) // self._shape.rate
        if self._indexer is not None and len(finished) > self._indexer.index_topk:
            queries, hidden = asking
            keys = decode(finished[:, self._key_bytes :], self._dtype)
            scores = self._indexer.scorer(queries[None], keys[None], hidden[None])[0].masked_fill(~visible, -torch.inf)
            # Scores tie at 0 where no head responds. The earlier row wins, however the sequence was chunked.
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : self._indexer.index_topk]
            visible &= torch.zeros_like(visible).scatter_(1, best, True)
        wanted = visible.any(0)
        return decode(finished[wanted, : self._key_bytes], self._dtype), visible[:, wanted]

    def _pool(self, module: Any, raw: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`raw` is [rows, the tokens that each pools, values and gates]."""
        rate, groups = self._shape.rate, self._shape.groups
        values, gates = raw.chunk(2, dim=2)
        gates = gates + module.position_bias.repeat(groups, 1)
        if groups == 2:  # a token gives its first half to the next group's row, and its second to its own group's
            earlier, size = torch.arange(2 * rate)[:, None] < rate, module.head_dim
            values, gates = (torch.where(earlier, x[..., :size], x[..., size:]) for x in (values, gates))
            gates.masked_fill_(earlier & (positions == 0)[:, None, None], -torch.inf)
        return _rotated(module, module.kv_norm((values * gates.softmax(1)).sum(1))[:, None], positions)[:, 0]


def _rotated(module: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`x` is [rows, heads, size]."""
    return apply_rotary_pos_emb(x, *module.rotary_emb(x, positions, layer_type="compress"))
