"""Paged attention on a GPU: prepares each step's inputs on the host, and launches the kernels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from engine.kernels.batch import Batch
from engine.kernels.cuda import workspace
from engine.kernels.cuda.attention_kernel import attend
from engine.kernels.cuda.attention_plan import Demand, rough_history, tile_rows
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.norm import rms_norm
from engine.kernels.cuda.pages import PageTable, StepInputs
from engine.kernels.cuda.pages_format import DTYPES
from engine.kernels.cuda.rope import rotate_and_store, store_latent
from engine.kernels.cuda.transfer import upload
from engine.kernels.interface import AttentionLayer
from engine.kernels.reference.latent import rotated

_NO_WINDOW = 1 << 30
_KEY_TILE_BYTES = 16 << 10  # so that the tiles in flight, of keys and values, fit in any card's shared memory
_MERGED_FLOATS = 8 << 10  # loaded at once, into registers
# Addresses are loaded ahead of the tiles that they lead to, and the compiler shares the stages between the two.
_STAGES = 5
_USUAL_SIZE = 256  # of a head. Larger ones get more warps, and in float32 leave no room to read ahead.


class _LayerShape(NamedTuple):
    """Layers that agree in these share a step's inputs."""

    group: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    heavy: bool  # in float32 or with very large heads, which a wide tile has no room for


class PagedAttention:
    """Fused attention over the paged cache, for the batch that was last bound."""

    def __init__(self, card: Card, reserve_bytes: int) -> None:
        """Allocates the workspace. With less than the reserve that workspace.py gives, rows are split less."""
        device, multiprocessors = card.device, card.multiprocessors
        counters = workspace.counters(multiprocessors)
        self.workspace = torch.zeros(max(reserve_bytes // 4, counters + 1), device=device)
        self._counters = self.workspace[:counters].view(torch.int32)
        self._slots = self.workspace[counters:]
        self._device = device
        self._programs = multiprocessors * workspace.SLOTS_PER_MULTIPROCESSOR
        self._tables: dict[int, PageTable] = {}
        self._inputs: dict[tuple[_LayerShape, int | None], StepInputs] = {}
        self._batch: Batch | None = None
        self._fixed_rows: int | None = None
        self._reaches: torch.Tensor | None = None
        self._bound: dict[_LayerShape, tuple[AttentionLayer, StepInputs]] = {}

    @property
    def bound_layers(self) -> list[AttentionLayer]:
        """Enough layers to stand for all that have been used with this batch."""
        return [layer for layer, _ in self._bound.values()]

    def bind(self, batch: Batch, fixed_rows: int | None = None, layers: Iterable[AttentionLayer] = ()) -> None:
        """Makes this the batch that launches work on. Inputs for `layers` are sent now, and others' at first use.

        With `fixed_rows`, a batch of one-token spans is padded to that many rows. Every launch then has the same
        arguments whatever the batch, so a graph of them can be replayed once its layers have been bound.
        """
        if batch is not self._batch or fixed_rows != self._fixed_rows:
            if fixed_rows is not None and not batch.first_rows[-1] == len(batch.spans) <= fixed_rows:
                found = f"{batch.first_rows[-1]} tokens in {len(batch.spans)} spans"
                raise ValueError(f"{found} are not a decode batch of up to {fixed_rows} rows.")
            self._batch = batch
            self._fixed_rows = fixed_rows
            self._bound = {}
            self._reaches = None
        for layer in layers:
            self._prepared(layer)

    def rope_and_store(self, qkv: torch.Tensor, rotation: torch.Tensor | None, layer: AttentionLayer) -> None:
        places = self._prepared(layer).places
        group = layer.heads // layer.kv_heads
        if layer.latent:
            assert layer.key_norm and rotation is not None
            latents = rms_norm(qkv[:, : layer.latent].contiguous(), layer.key_norm, torch.float32)
            rotaries = rotated(qkv[:, None, layer.latent :], rotation, layer.paired)
            sizes = layer.latent, _padded(layer.latent), rotaries.shape[2], _padded(rotaries.shape[2])
            store_latent[(len(places),)](latents, rotaries, places, layer.place.offset, *sizes, DTYPES[layer.dtype])
            return
        norms = layer.query_norm, layer.key_norm, layer.value_norm
        rotate_and_store[len(places), layer.kv_heads](
            qkv,
            places,
            rotation,
            *(norm.weight if norm else None for norm in norms),
            *(norm.eps if norm else 0.0 for norm in norms),
            layer.place.offset,
            kv_heads=layer.kv_heads,
            group=group,
            padded_group=_padded(group),
            first_key=_heads_before_keys(layer),
            projected=layer.projected,
            size=layer.head_size,
            padded_size=_padded(layer.head_size),
            rotated=0 if rotation is None else rotation.shape[1],
            cache=DTYPES[layer.dtype],
            num_warps=1 if group * layer.head_size <= 1024 else 4,
        )

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        """Returns attention's result in the dtype of `qkv`. Padding rows are left unwritten."""
        inputs = self._prepared(layer)
        width = layer.latent or layer.head_size
        size = max(16, _padded(width))
        rotary = layer.head_size - width
        assert inputs.demand is not None and self._batch is not None
        if layer.both_ways and self._reaches is None and self._batch.reaches is not None:
            self._reaches = upload(self._batch.reaches, self._device)
        rows = inputs.demand.tile_rows
        out = qkv.new_empty(len(qkv), layer.heads * width)
        operands = layer.dtype
        if operands == torch.int8:  # either 16-bit type holds its values exactly
            operands = torch.bfloat16 if qkv.dtype == torch.bfloat16 else torch.float16
        merged_rows = 4 if rows == workspace.NARROW_TILE else 16  # few rows come with many splits
        attend[(len(inputs.items) * layer.kv_heads,)](
            qkv,
            out,
            inputs.spans,
            inputs.items,
            self._counters,
            self._slots,
            layer.sinks,
            self._reaches if layer.both_ways else None,
            layer.place.offset,
            min(layer.window or _NO_WINDOW, _NO_WINDOW),
            layer.first,
            float(layer.scale),
            float(layer.softcap or 0),
            kv_heads=layer.kv_heads,
            group=layer.heads // layer.kv_heads,
            size=width,
            padded_size=size,
            rotary=rotary,
            padded_rotary=max(16, _padded(rotary)),
            row_heads=_heads_before_keys(layer) + layer.projected * layer.kv_heads,
            cache=DTYPES[layer.dtype],
            operands=DTYPES[operands],
            capped=bool(layer.softcap),
            tile_rows=rows,
            tile_keys=_tile_keys(rows, size * operands.itemsize),
            merged_rows=merged_rows,
            merged_splits=min(16, _MERGED_FLOATS // (merged_rows * size)),
            num_warps=8 if size > _USUAL_SIZE else 4,
            num_stages=1 if size > _USUAL_SIZE and operands == torch.float32 else _STAGES,
        )
        return out.mul_(qkv[:, out.shape[1] : 2 * out.shape[1]].sigmoid()) if layer.gated else out

    def _prepared(self, layer: AttentionLayer) -> StepInputs:
        """Returns the layer's inputs for the bound batch, which are sent to the device at first use."""
        heavy = layer.dtype == torch.float32 or (layer.latent or layer.head_size) > _USUAL_SIZE
        shape = _LayerShape(layer.place.group, layer.heads, layer.kv_heads, layer.head_size, layer.window, heavy)
        if shape not in self._bound:
            assert self._batch is not None, "bind comes first"
            if shape.group not in self._tables:
                self._tables[shape.group] = PageTable(self._device, shape.group)
            if (shape, self._fixed_rows) not in self._inputs:
                self._inputs[shape, self._fixed_rows] = StepInputs(self._device, self._fixed_rows)
            inputs = self._inputs[shape, self._fixed_rows]
            inputs.set_rows(*self._tables[shape.group].update(self._batch))
            inputs.set_plan(self._demand(shape, self._batch))
            self._bound[shape] = layer, inputs
        return self._bound[shape][1]

    def _demand(self, shape: _LayerShape, batch: Batch) -> Demand:
        spans = tuple((len(span.tokens), rough_history(span.start, shape.window)) for span in batch.spans)
        group = shape.heads // shape.kv_heads
        rows = tile_rows(max((width for width, _ in spans), default=1), group, shape.heavy)
        slots = min(self._programs, len(self._slots) // workspace.slot_floats(rows, shape.head_size))
        return Demand(spans, group, shape.window, rows, slots // shape.kv_heads)


def _tile_keys(rows: int, head_bytes: int) -> int:
    """Returns how many keys a tile has. The queries share its memory, so a large tile of them leaves less."""
    room = _KEY_TILE_BYTES if rows * head_bytes <= _KEY_TILE_BYTES else _KEY_TILE_BYTES // 2
    return max(16, min(64, room // head_bytes))


def _heads_before_keys(layer: AttentionLayer) -> int:
    """Returns the heads that come before the keys in a row: the queries, and any gates."""
    return 2 * layer.heads if layer.gated else layer.heads


def _padded(count: int) -> int:
    """Rounds up to a power of two, which the sizes of Triton's tensors must be."""
    return 1 << (count - 1).bit_length()
