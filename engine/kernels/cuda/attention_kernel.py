"""The attention kernel. A program takes one item of the plan for one KV head.

Scores are kept in base 2. The last split of a tile to finish merges them all, in their own order, so there is no
second launch, no program waits for another, and the result does not depend on which came last.
"""

import triton
import triton.language as tl

from engine.kernels.cuda.pages_format import TOKENS, locate, locate_latent

_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR = tl.constexpr(-1e30)  # a peak before any key. Being finite, it keeps inf - inf out of the rescaling.


@triton.jit(do_not_specialize=["window", "first"])
def attend(
    qkv,
    out,
    spans,
    items,
    counters,
    slots,
    sinks,
    reaches,
    offset,
    window,
    first,
    scale,
    softcap,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    rotary: tl.constexpr,
    padded_rotary: tl.constexpr,
    row_heads: tl.constexpr,
    cache: tl.constexpr,
    operands: tl.constexpr,
    capped: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    merged_rows: tl.constexpr,
    merged_splits: tl.constexpr,
):
    """Computes one split of one tile of queries, and merges the tile's splits if it is the last to finish.

    With `rotary`, attention is latent: a query has that many more dimensions, and a key is also its value.
    """
    kv_head = tl.program_id(0) % kv_heads
    item = items + tl.program_id(0) // kv_heads * 5
    span = spans + tl.load(item) * 4
    first_row = tl.load(item + 1).to(tl.int32)
    split = tl.load(item + 2).to(tl.int32)
    splits = tl.load(item + 3).to(tl.int32)
    first_slot = tl.load(item + 4).to(tl.int32) * kv_heads + kv_head
    if splits == 0:
        return
    batch_row = tl.load(span)
    end_row = tl.minimum(first_row + tile_rows, tl.load(span + 1).to(tl.int32) * group)
    start = tl.load(span + 2).to(tl.int32)
    table = tl.load(span + 3).to(tl.pointer_type(tl.int64))

    rows, dims = first_row + tl.arange(0, tile_rows), tl.arange(0, padded_size)
    live = (rows < end_row)[:, None] & (dims < size)[None, :]
    heads = (batch_row + rows // group) * row_heads + kv_head * group + rows % group
    queries_at = qkv + heads[:, None] * (size + rotary)
    queries = tl.load(queries_at + dims[None, :], live, 0.0).to(operands)
    if rotary:
        turned = tl.arange(0, padded_rotary)[None, :]
        rotated_queries = tl.load(queries_at + size + turned, (rows < end_row)[:, None] & (turned < rotary), 0.0)

    positions = start + rows // group
    oldest, end = tl.maximum(first, start + first_row // group - window + 1), start + (end_row - 1) // group + 1
    latest = positions
    if reaches is not None:
        latest = tl.load(reaches + batch_row + rows // group, rows < end_row, 0)
        end = tl.max(latest) + 1
    first_tile = oldest // tile_keys
    tiles = (end - 1) // tile_keys + 1 - first_tile
    low, high = first_tile + tiles * split // splits, first_tile + tiles * (split + 1) // splits

    peak = tl.full([tile_rows], _FLOOR, tl.float32)
    mass = tl.full([tile_rows], 0.0, tl.float32)
    sums = tl.full([tile_rows, padded_size], 0.0, tl.float32)
    if sinks is not None:  # the first split counts it, as a key without a value
        sink = tl.load(sinks + kv_head * group + rows % group) * _LOG2_E
        peak, mass = tl.where(split == 0, sink, peak), tl.where(split == 0, 1.0, mass)
    for tile in range(low, high):
        at = tile * tile_keys + tl.arange(0, tile_keys)
        held = (at >= oldest) & (at < end)  # the rest may be freed, or hold anything
        blocks = tl.load(table + at // TOKENS, held, 0)
        wanted = held[:, None] & (dims < size)[None, :]
        if rotary:
            keys_at, rotaries_at, key_scales, rotary_scales = locate_latent(
                blocks, at % TOKENS, offset, size, rotary, cache
            )
            keys = tl.load(keys_at[:, None] + dims[None, :], wanted, 0.0).to(operands)
            values, value_scales = keys, key_scales
            if cache == tl.int8:  # bytes that feed two products are not read ahead. Another filler makes two loads.
                values = tl.load(keys_at[:, None] + dims[None, :], wanted, 1).to(operands)
        else:
            keys_at, values_at, key_scales, value_scales = locate(blocks, at % TOKENS, offset, kv_head, size, cache)
            keys = tl.load(keys_at[:, None] + dims[None, :], wanted, 0.0).to(operands)
            values = tl.load(values_at[:, None] + dims[None, :], wanted, 0.0).to(operands)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if cache == tl.int8:
            scores *= tl.load(key_scales, held, 0.0)[None, :]
        if rotary:
            rotaries = tl.load(rotaries_at[:, None] + turned, held[:, None] & (turned < rotary), 0.0).to(operands)
            more = tl.dot(rotated_queries.to(operands), tl.trans(rotaries), input_precision="ieee")
            if cache == tl.int8:
                more *= tl.load(rotary_scales, held, 0.0)[None, :]
            scores += more
        if capped:
            tanh = 1 - 2 / (1 + tl.exp2(scores * (2 * _LOG2_E * scale / softcap)))
            scores = tanh * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        seen = held[None, :] & (at[None, :] <= latest[:, None]) & (positions[:, None] - at[None, :] < window)
        scores = tl.where(seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        if cache == tl.int8:  # with the bare scale, small weights would vanish in float16
            weights *= tl.load(value_scales, held, 0.0)[None, :] * 127
        sums = tl.dot(weights.to(operands), values, sums * decay[:, None], input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)  # a split may hold no key that a row sees
    sums *= ((1 / 127 if cache == tl.int8 else 1.0) / mass)[:, None]
    out += (batch_row * kv_heads + kv_head) * group * size
    if splits == 1:
        tl.store(_outputs(out, rows, dims, kv_heads, group, size), sums, live)
        return

    slot_floats: tl.constexpr = tile_rows * (size + 1)
    slots += first_slot * slot_floats
    slot, own = slots + split * kv_heads * slot_floats, tl.arange(0, tile_rows)
    tl.store(slot + own[:, None] * size + dims[None, :], sums, live)
    tl.store(slot + tile_rows * size + own, peak + tl.log2(mass), rows < end_row)
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    if tl.atomic_add(counters + first_slot, 1, sem="acq_rel", scope="gpu") == splits - 1:
        tl.store(counters + first_slot, 0)  # for the next launch
        for row in range(0, end_row - first_row, merged_rows):
            some = row + tl.arange(0, merged_rows)
            real = first_row + some < end_row
            merged = _merge(slots, splits, some, real, dims, kv_heads * slot_floats, tile_rows, size, merged_splits)
            targets = _outputs(out, first_row + some, dims, kv_heads, group, size)
            tl.store(targets, merged, real[:, None] & (dims < size)[None, :])


@triton.jit
def _outputs(out, rows, dims, kv_heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr):
    """Returns the pointers to some query rows' results."""
    heads = (rows // group).to(tl.int64) * kv_heads * group + rows % group
    return out + heads[:, None] * size + dims[None, :]


@triton.jit
def _merge(
    slots,
    splits,
    rows,
    real,
    dims,
    stride: tl.constexpr,
    tile_rows: tl.constexpr,
    size: tl.constexpr,
    at_once: tl.constexpr,
):
    """Returns the splits' outputs, weighted by their log-sum-exps.

    Other multiprocessors wrote them, so the loads bypass L1.
    """
    peak = tl.full([rows.shape[0]], _FLOOR, tl.float32)
    mass = tl.full([rows.shape[0]], 0.0, tl.float32)
    sums = tl.full([rows.shape[0], dims.shape[0]], 0.0, tl.float32)
    for first in range(0, splits, at_once):
        some = first + tl.arange(0, at_once)
        slot, live = slots + some[:, None] * stride, (some < splits)[:, None] & real[None, :]
        totals = tl.load(slot + tile_rows * size + rows[None, :], live, _FLOOR, cache_modifier=".cg")
        parts_at = (slot + rows[None, :] * size)[:, :, None] + dims[None, None, :]
        parts = tl.load(parts_at, live[:, :, None] & (dims < size)[None, None, :], 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(totals, 0))
        weights, decay = tl.exp2(totals - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 0)
        sums = sums * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
    return sums / mass[:, None]
