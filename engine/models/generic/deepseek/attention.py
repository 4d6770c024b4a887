"""One layer's attention: the projections around the back end's compressed attention."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from cache.layout import CompressedKind, LayerKind, LayerPlace, RollingKind
from engine.kernels.batch import Batch
from engine.kernels.compressed import CompressedLayer, IndexQueries, Pooler, Pooling, Unpooled
from engine.kernels.interface import Backend, HeadLinear, Linear, Norm
from engine.models.layers.compressed_attention import CompressedAttention, Compression
from engine.models.precision import Precision

# Returns the table of the RoPE with this name, for the positions that lie so many tokens before a batch's.
Rotations = Callable[[str, int], torch.Tensor]


def rotations_of(batch: Batch, rotary: Any, backend: Backend) -> Rotations:
    """Returns a batch's RoPE tables, each made once for all layers. `rotary` is the model's rotary embedding."""

    @cache
    def table(rope: str, back: int) -> torch.Tensor:
        frequencies = getattr(rotary, f"{rope}_inv_freq")
        scale = getattr(rotary, f"{rope}_attention_scaling")
        return backend.rotation(batch.positions - back, frequencies, scale)

    return table


def norm_of(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


class Attention:
    """One layer's attention, with its packed matrices and its part of the cache."""

    def __init__(
        self,
        module: Any,
        rotary: Any,
        layer: CompressedAttention,
        places: Iterator[tuple[LayerKind, LayerPlace]],
        precision: Precision,
        backend: Backend,
    ) -> None:
        """Takes the layer's places from `places`, and its weights from `module`, which is packed."""
        self._backend = backend
        self._rope = module.rope_layer_type
        self._compression = layer.compression
        self._query_latent: Linear = module.q_a_proj.packed
        self._query: Linear = module.q_b_proj.packed
        self._key: Linear = module.kv_proj.packed
        self._groups: HeadLinear = module.o_a_proj.packed
        self._output: Linear = module.o_b_proj.packed
        self._query_norm = norm_of(module.q_a_norm)
        self._key_norm = norm_of(module.kv_norm)
        indexer = module.compressor and module.compressor.indexer
        poolers = [each for each in (module.compressor, indexer) if each]
        self._pooler_inputs: list[Linear] = []  # each pooler's values, and then its gates
        for pooler in poolers:
            self._pooler_inputs += [pooler.kv_proj.packed, pooler.gate_proj.packed]
        self._index: tuple[Linear, Linear] | None = None
        if indexer:  # its scores go without their constant factors, which change no choice
            self._index = indexer.q_b_proj.packed, indexer.scorer.weights_proj.packed
        _, place = next(places)
        paged = CompressedLayer(
            heads=layer.heads,
            head_size=layer.head_size,
            rotary=2 * len(getattr(rotary, f"{self._rope}_inv_freq")),
            window=layer.window,
            first=layer.first,
            dtype=getattr(torch, precision.cache_dtype),
            place=place,
            sinks=module.sinks,
            eps=self._key_norm.eps,
            pooling=_pooling(layer.compression, poolers, places) if layer.compression else None,
        )
        self._paged = backend.compressed(paged)

    def store(self, x: torch.Tensor, batch: Batch, rotations: Rotations) -> None:
        """Writes the rows' keys to the cache, and any pooled rows that they finish."""
        unpooled = None
        if self._compression:
            raw = torch.cat([linear(x) for linear in self._pooler_inputs], dim=1)
            unpooled = Unpooled(raw, rotations(self._rope, self._compression.rate - 1))
        self._paged.store(self._backend.norm(self._key(x), self._key_norm), rotations(self._rope, 0), unpooled, batch)

    def __call__(self, x: torch.Tensor, batch: Batch, rotations: Rotations) -> torch.Tensor:
        self.store(x, batch, rotations)
        latents = self._backend.norm(self._query_latent(x), self._query_norm)
        index = None
        if self._index and self._has_choice(batch):
            index_queries, index_weights = self._index
            index = IndexQueries(index_queries(latents), index_weights(x))
        results = self._paged.attend(self._query(latents), rotations(self._rope, 0), index, batch)
        return self._output(self._groups(results))

    def _has_choice(self, batch: Batch) -> bool:
        """Whether any sequence has more pooled rows than the indexer picks. Otherwise it need not run."""
        assert self._compression
        longest = max(span.start + len(span.tokens) for span in batch.spans)
        return longest // self._compression.rate > self._compression.chosen


def _pooling(shape: Compression, modules: list[Any], places: Iterator[tuple[LayerKind, LayerPlace]]) -> Pooling:
    """Describes a layer's pooling to the back end, and takes its two places in the cache from `places`."""
    tail, tail_place = next(places)
    rows, rows_place = next(places)
    assert isinstance(tail, RollingKind) and isinstance(rows, CompressedKind)
    poolers = tuple(Pooler(each.head_dim, each.position_bias, each.kv_norm.weight) for each in modules)
    return Pooling(shape.groups, poolers, tail, tail_place, rows, rows_place, shape.index_heads, shape.chosen)
