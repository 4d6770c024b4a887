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

# The table of the RoPE with this name, for the positions that lie so many tokens before a batch's.
Rotations = Callable[[str, int], torch.Tensor]


def rotations_of(batch: Batch, rotary: Any, backend: Backend) -> Rotations:
    """`rotary` is the model's rotary embedding. Each table is made once, for all layers."""

    @cache
    def table(rope: str, back: int) -> torch.Tensor:
        frequencies, scale = getattr(rotary, f"{rope}_inv_freq"), getattr(rotary, f"{rope}_attention_scaling")
        return backend.rotation(batch.positions - back, frequencies, scale)

    return table


def norm_of(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


class Attention:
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
        self._backend, self._rope, self._compression = backend, module.rope_layer_type, layer.compression
        self._shorten: Linear = module.q_a_proj.packed
        self._query: Linear = module.q_b_proj.packed
        self._key: Linear = module.kv_proj.packed
        self._groups: HeadLinear = module.o_a_proj.packed
        self._output: Linear = module.o_b_proj.packed
        self._query_norm, self._key_norm = norm_of(module.q_a_norm), norm_of(module.kv_norm)
        indexer = module.compressor and module.compressor.indexer
        poolers = [each for each in (module.compressor, indexer) if each]
        self._raw: list[Linear] = [own.packed for each in poolers for own in (each.kv_proj, each.gate_proj)]
        self._index: tuple[Linear, Linear] | None = None
        if indexer:  # its scores go without their constant factors, which change no choice
            self._index = indexer.q_b_proj.packed, indexer.scorer.weights_proj.packed
        place = next(places)[1]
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
        unpooled = None
        if self._compression:
            raw = torch.cat([linear(x) for linear in self._raw], dim=1)
            unpooled = Unpooled(raw, rotations(self._rope, self._compression.rate - 1))
        self._paged.store(self._backend.norm(self._key(x), self._key_norm), rotations(self._rope, 0), unpooled, batch)

    def __call__(self, x: torch.Tensor, batch: Batch, rotations: Rotations) -> torch.Tensor:
        self.store(x, batch, rotations)
        latents, index = self._backend.norm(self._shorten(x), self._query_norm), None
        if self._index and self._has_choice(batch):
            index = IndexQueries(self._index[0](latents), self._index[1](x))
        results = self._paged.attend(self._query(latents), rotations(self._rope, 0), index, batch)
        return self._output(self._groups(results))

    def _has_choice(self, batch: Batch) -> bool:
        assert self._compression
        longest = max(span.start + len(span.tokens) for span in batch.spans)
        return longest // self._compression.rate > self._compression.chosen


def _pooling(shape: Compression, modules: list[Any], places: Iterator[tuple[LayerKind, LayerPlace]]) -> Pooling:
    (tail, tail_place), (rows, rows_place) = next(places), next(places)
    assert isinstance(tail, RollingKind) and isinstance(rows, CompressedKind)
    poolers = tuple(Pooler(each.head_dim, each.position_bias, each.kv_norm.weight) for each in modules)
    return Pooling(shape.groups, poolers, tail, tail_place, rows, rows_place, shape.index_heads, shape.chosen)
