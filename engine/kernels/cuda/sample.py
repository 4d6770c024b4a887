"""Draws tokens on the device, with the reference back end's random numbers. Nothing here waits for it.

A draw's winner is the token whose weight, over its own noise, is the largest. No cutoff needs a sort: each is a bar
that a logit has to exceed, and only the tiles whose peaks exceed it are read again.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.cuda.transfer import upload
from engine.kernels.cuda.vocabulary_tiles import (
    NO_TOKEN,
    PIECE,
    SUMMARIZED,
    TILES,
    from_ordered,
    read_piece,
    summary_programs,
    tile_width,
    to_ordered,
)
from engine.kernels.interface import Draw

# A draw as the kernels read it, in words of four bytes.
_FIELDS = np.dtype(
    [("row", "i4"), ("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("key", "u8")]
)
_WORDS = tl.constexpr(7)
_SUMMARY = tl.constexpr(4)  # numbers for each tile: its peak, its mass, its winner's score, and its winner
_GATHERED = tl.constexpr(32)  # tiles that are read again at a time
_HANDED_ON = tl.constexpr(256)  # tokens, by one program


@triton.jit
def _mix(bits, word):
    """Hashes 32 bits of the key into each token's bits."""
    bits = (bits ^ word.to(tl.uint32, bitcast=True)) * 0x9E3779B1
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    return bits ^ (bits >> 13)


@triton.jit
def _noise(tokens, words):
    """Returns each token's exponential noise, -log(1 - u).

    The small values decide a draw, and 1 - u would lose their digits, so they take the series.
    """
    count = (_mix(_mix(tokens.to(tl.uint32), tl.load(words + 5)), tl.load(words + 6)) >> 1).to(tl.int32)
    u = (count.to(tl.float32) + 0.5) * 4.656612873077393e-10
    rest = ((0x7FFFFFFF - count).to(tl.float32) + 0.5) * 4.656612873077393e-10
    return tl.where(u < 0.05, u * (1 + u * (0.5 + u * (1 / 3 + u * (0.25 + u * 0.2)))), -tl.log(rest))


@triton.jit
def _float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _first_best(values, tokens):
    """Returns the largest value, and the lowest token that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, NO_TOKEN))


@triton.jit(do_not_specialize=["logits", "stride", "vocabulary", "width"])
def _summarize(logits, stride, vocabulary, width, fields, summaries):
    """Summarizes a few tiles for one draw. A tile's weights are relative to its own peak, which NaN spoils."""
    draw = tl.program_id(0).to(tl.int64)
    words = fields + _WORDS * draw
    row = logits + tl.load(words).to(tl.int64) * stride
    temperature = _float(words + 1)
    tiles = tl.program_id(1) * SUMMARIZED + tl.arange(0, SUMMARIZED)

    highest = tl.full([SUMMARIZED, PIECE], -float("inf"), tl.float32)
    leaders = tl.zeros([SUMMARIZED, PIECE], tl.int32)
    broken = tl.zeros([SUMMARIZED, PIECE], tl.int32)
    for first in range(0, width, PIECE):
        tokens, values = read_piece(row, vocabulary, tiles, width, first)
        broken |= (values != values).to(tl.int32)
        leaders = tl.where(values > highest, tokens, leaders)
        highest = tl.where(values > highest, values, highest)
    peaks = tl.max(highest, 1)
    winners = tl.min(tl.where(highest == peaks[:, None], leaders, NO_TOKEN), 1)

    summary = summaries + draw * _SUMMARY * TILES + tiles
    if temperature > 0:
        finite = tl.abs(peaks) < float("inf")
        bases = tl.where(finite, peaks, 0.0)
        masses = tl.zeros([SUMMARIZED, PIECE], tl.float32)
        scores = tl.zeros([SUMMARIZED, PIECE], tl.float32)
        for first in range(0, width, PIECE):
            tokens, values = read_piece(row, vocabulary, tiles, width, first)
            weights = tl.exp((values - bases[:, None]) / temperature)
            masses += weights
            score = weights / _noise(tokens, words)
            leaders = tl.where(score > scores, tokens, leaders)
            scores = tl.where(score > scores, score, scores)
        best = tl.max(scores, 1)
        winners = tl.where(finite, tl.min(tl.where(scores == best[:, None], leaders, NO_TOKEN), 1), winners)
        tl.store(summary + TILES, tl.sum(masses, 1))
        tl.store(summary + 2 * TILES, best)
    tl.store(summary, tl.where(tl.max(broken, 1) > 0, float("nan"), peaks))
    tl.store(summary + 3 * TILES, winners.to(tl.float32, bitcast=True))


@triton.jit
def _gathered_tiles(ranks, first):
    """Returns the next few chosen tiles, after the `first` so many. `ranks` counts the chosen ones up to each tile.

    Where they run out it gives tiles beyond the row.
    """
    places = first + tl.arange(0, _GATHERED)
    return tl.sum((ranks[None, :] <= places[:, None]).to(tl.int32), 1)


@triton.jit
def _count_above(row, vocabulary, width, peaks, bar, enough):
    """Returns how many logits exceed the bar, or any count above `enough` if there are more than that."""
    chosen = (peaks > bar).to(tl.int32)
    count = tl.sum(chosen)
    if count <= enough:
        ranks = tl.cumsum(chosen, 0)
        counts = tl.zeros([_GATHERED, PIECE], tl.int32)
        for first_tile in range(0, count, _GATHERED):
            tiles = _gathered_tiles(ranks, first_tile)
            for first in range(0, width, PIECE):
                _, values = read_piece(row, vocabulary, tiles, width, first)
                counts += (values > bar).to(tl.int32)
        count = tl.sum(counts)
    return count


@triton.jit
def _top_k_bar(row, vocabulary, width, peaks, peak, top_k):
    """Returns a bar that the `top_k` largest logits exceed, with any that equal the last. It bisects the floats."""
    low = to_ordered(tl.full([], -float("inf"), tl.float32)).to(tl.int64)
    high = to_ordered(peak).to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        count = _count_above(row, vocabulary, width, peaks, from_ordered(middle.to(tl.int32)), top_k)
        low = tl.where(count >= top_k, middle, low)
        high = tl.where(count <= top_k, middle, high)
    return from_ordered(low.to(tl.int32))


@triton.jit
def _mass_above(row, vocabulary, width, peaks, bar, peak, temperature):
    """Returns the sum of the weights of the logits that exceed the bar."""
    chosen = (peaks > bar).to(tl.int32)
    ranks = tl.cumsum(chosen, 0)
    masses = tl.zeros([_GATHERED, PIECE], tl.float32)
    for first_tile in range(0, tl.sum(chosen), _GATHERED):
        tiles = _gathered_tiles(ranks, first_tile)
        for first in range(0, width, PIECE):
            _, values = read_piece(row, vocabulary, tiles, width, first)
            masses += tl.where(values > bar, tl.exp((values - peak) / temperature), 0.0)
    return tl.sum(tl.sum(masses, 1), 0)


@triton.jit
def _winner_above(row, vocabulary, width, peaks, bar, peak, temperature, min_p, words):
    """Returns the winner among the tokens that exceed the bar and weigh at least `min_p`, as the peak's does."""
    chosen = ((peaks > bar) & ((peaks == peak) | (tl.exp((peaks - peak) / temperature) >= min_p))).to(tl.int32)
    ranks = tl.cumsum(chosen, 0)
    scores = tl.full([_GATHERED, PIECE], -1.0, tl.float32)
    winners = tl.zeros([_GATHERED, PIECE], tl.int32)
    for first_tile in range(0, tl.sum(chosen), _GATHERED):
        tiles = _gathered_tiles(ranks, first_tile)
        for first in range(0, width, PIECE):
            tokens, values = read_piece(row, vocabulary, tiles, width, first)
            weights = tl.exp((values - peak) / temperature)
            score = weights / _noise(tokens, words)
            better = (values > bar) & ((values == peak) | (weights >= min_p)) & (score > scores)
            winners = tl.where(better, tokens, winners)
            scores = tl.where(better, score, scores)
    _, winner = _first_best(scores, winners)
    return winner


@triton.jit(do_not_specialize=["logits", "stride", "vocabulary", "width"])
def _choose(logits, stride, vocabulary, width, fields, summaries, out):
    """Draws one token from the summaries of its row.

    A winner that a cutoff leaves out rules out all that weigh no more, and the rest are drawn from again.
    """
    draw = tl.program_id(0).to(tl.int64)
    words = fields + _WORDS * draw
    row = logits + tl.load(words).to(tl.int64) * stride
    temperature = _float(words + 1)
    tiles = tl.arange(0, TILES)
    inside = tiles * width < vocabulary
    summary = summaries + draw * _SUMMARY * TILES + tiles
    peaks = tl.load(summary, mask=inside, other=-float("inf"))
    winners = tl.load(summary + 3 * TILES, mask=inside, other=0.0).to(tl.int32, bitcast=True)
    peak, token = _first_best(peaks, winners)

    if (tl.max((peaks != peaks).to(tl.int32)) > 0) | (peak == -float("inf")):
        token = tl.full([], -1, tl.int32)
    elif (temperature > 0) & (peak < float("inf")):
        top_k, top_p, min_p = tl.load(words + 2), _float(words + 3), _float(words + 4)
        scales = tl.exp((peaks - peak) / temperature)
        total = tl.sum(scales * tl.load(summary + TILES, mask=inside, other=0.0))
        _, token = _first_best(scales * tl.load(summary + 2 * TILES, mask=inside, other=0.0), winners)
        bar = tl.full([], -float("inf"), tl.float32)
        if top_k > 0:
            bar = _top_k_bar(row, vocabulary, width, peaks, peak, top_k)
            if top_p < 1:
                total = _mass_above(row, vocabulary, width, peaks, bar, peak, temperature)
        logit = tl.load(row + token)
        kept = logit == peak  # the likeliest token is always in
        while kept == 0:
            kept = (logit > bar) & (tl.exp((logit - peak) / temperature) >= min_p)
            if kept & (top_p < 1):
                kept = _mass_above(row, vocabulary, width, peaks, logit, peak, temperature) < top_p * total
            if kept == 0:
                bar = tl.maximum(bar, logit)
                token = _winner_above(row, vocabulary, width, peaks, bar, peak, temperature, min_p, words)
                logit = tl.load(row + token)
                kept = logit == peak
    tl.store(out + draw, token)


def sample(logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> torch.Tensor:
    """Returns a token for each draw, ignoring any adjustment, as int32 on the device."""
    records = []
    for draw in draws:
        top_k = draw.top_k if draw.top_k < vocabulary else 0  # one that keeps every token is off
        records.append((draw.row, draw.temperature, top_k, draw.top_p, draw.min_p, draw.key))
    fields = upload(torch.from_numpy(np.array(records, _FIELDS).view(np.int32)), logits.device)
    summaries = logits.new_empty((len(draws), _SUMMARY.value, TILES.value))
    out = logits.new_empty(len(draws), dtype=torch.int32)
    rows = logits, logits.stride(0), vocabulary, tile_width(vocabulary)
    _summarize[len(draws), summary_programs(vocabulary)](*rows, fields, summaries, num_warps=8)
    _choose[(len(draws),)](*rows, fields, summaries, out, num_warps=16)
    return out


@triton.jit(do_not_specialize=["count", "drawn", "vocabulary"])
def _hand_on(tokens, count, drawn, vocabulary, out):
    places = tl.program_id(0) * _HANDED_ON + tl.arange(0, _HANDED_ON)
    own = tl.load(tokens + places, mask=places < count, other=0)
    handed = tl.load(drawn + (-1 - own), mask=own < 0, other=0)
    handed = tl.minimum(tl.maximum(handed, 0), vocabulary - 1)
    tl.store(out + places, tl.where(own < 0, handed, own), mask=places < count)


def hand_on(tokens: torch.Tensor, drawn: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """Does `Backend.hand_on`."""
    out = drawn.new_empty(len(tokens))
    grid = (-(-len(tokens) // _HANDED_ON.value),)
    _hand_on[grid](upload(tokens, drawn.device), len(tokens), drawn, vocabulary, out)
    return out
