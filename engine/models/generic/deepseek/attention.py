"""One layer's attention: over its sliding window, its compressed rows and a sink. Every key is its own value."""

from collections.abc import Iterator
from typing import Any

import torch

from cache.layout import BLOCK_TOKENS, LayerKind, LayerPlace
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend
from engine.kernels.reference.rows import PagedRows, decode, encode
from engine.models.generic.deepseek.compressor import Compressor
from engine.models.layers.compressed_attention import TILE_SCORES, CompressedAttention
from engine.models.precision import Precision


class Attention:
    def __init__(
        self,
        module: Any,
        layer: CompressedAttention,
        places: Iterator[tuple[LayerKind, LayerPlace]],
        precision: Precision,
        backend: Backend,
        first: int = 0,
    ) -> None:
        """Takes the layer's places from `places`, and its compressor from `module`, which keeps its projections.

        No token sees the positions before `first`.
        """
        self._backend, self._first = backend, first
        self._window = layer.window
        self._scale, self._sinks = module.scaling, module.sinks[:, None]
        self._dtype: torch.dtype = getattr(torch, precision.cache_dtype)
        self._recent = PagedRows(next(places)[1], BLOCK_TOKENS, precision.head_bytes(module.head_dim))
        self._heads = max(module.num_heads, layer.compression.index_heads if layer.compression else 0)
        self._compressor = None
        self._seen: list[torch.Tensor] = []
        if layer.compression:
            self._compressor = Compressor(module.compressor, layer.compression, places, precision)
            module.compressor = None
            # The compressor's inputs do not come through the attention interface.
            module.q_a_proj.register_forward_hook(lambda _, inputs, __: self._seen.append(inputs[0][0]))
            module.q_a_norm.register_forward_hook(lambda _, __, latents: self._seen.append(latents[0]))

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, batch: Batch) -> torch.Tensor:
        """`queries` is [rows, heads, size], as the result is, and `keys` is [rows, size]. Both are rotated."""
        self._backend.launches["gather"] += 1
        seen, self._seen = self._seen[-2:], []
        asking: tuple[torch.Tensor, ...] = ()
        if self._compressor:
            hidden, latents = seen
            self._compressor.advance(hidden, batch)
            asking = self._compressor.index_queries(hidden, latents, batch)
        self.store(keys, batch)
        outputs: list[torch.Tensor] = []
        for span, row in zip(batch.spans, batch.first_rows, strict=False):
            own = slice(row, row + len(span.tokens))
            outputs += self._attend(batch, span, queries[own], [x[own] for x in asking])
        return torch.cat(outputs)

    def store(self, keys: torch.Tensor, batch: Batch) -> None:
        encoded = encode(keys, self._dtype)
        for span, row in zip(batch.spans, batch.first_rows, strict=False):
            self._recent.write(batch, span, span.start, encoded[row : row + len(span.tokens)])

    def _attend(
        self, batch: Batch, span: Span, queries: torch.Tensor, asking: list[torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        end = span.start + len(queries)
        window = self._window or end
        oldest = max(self._first, span.start - window + 1)
        recent = decode(self._recent.read(batch, span, oldest, end), self._dtype)
        finished = self._compressor.finished(batch, span) if self._compressor else None
        tile = max(1, TILE_SCORES // (self._heads * (len(recent) + (0 if finished is None else len(finished)))))
        for first in range(span.start, end, tile):
            since, until = max(self._first, first - window + 1), min(end, first + tile)
            positions, own = torch.arange(first, until)[:, None], slice(first - span.start, until - span.start)
            distances = positions - torch.arange(since, until)
            keys, visible = recent[since - oldest : until - oldest], (distances >= 0) & (distances < window)
            if self._compressor and finished is not None:
                rows, chosen = self._compressor.choose(finished, positions, [x[own] for x in asking])
                keys, visible = torch.cat([keys, rows]), torch.cat([visible, chosen], dim=1)
            scores = (queries[own] @ keys.T).mul_(self._scale).masked_fill_(~visible[:, None], -torch.inf)
            shares = torch.cat([scores, self._sinks.expand(len(scores), -1, 1)], dim=2).softmax(2)
            yield shares[..., :-1] @ keys
