"""Computes logprobs on the device, row by row. Nothing here waits for it."""

from typing import Any, NamedTuple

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
from engine.sampling import Logprob

_NO_KEY = tl.constexpr(-(2**63) + 1)  # below that of any token


class Scored(NamedTuple):
    """One logprob to compute."""

    row: int  # of the logits
    place: int  # of its token, among those that are given
    alternatives: int


@triton.jit
def _keys(values, tokens, vocabulary):
    """Returns integers that order the tokens: the likelier is the larger, and of equals the lower token."""
    keys = (to_ordered(values).to(tl.int64) << 32) | (tokens ^ NO_TOKEN).to(tl.int64)
    return tl.where(tokens < vocabulary, keys, _NO_KEY)


@triton.jit(do_not_specialize=["logits", "stride", "length", "vocabulary", "width"])
def _summarize_scores(logits, stride, length, vocabulary, width, asks, sums, leaders):
    """Finds, for a few tiles of one row, the peak, the mass relative to that, and the key of the likeliest token."""
    ask = tl.program_id(0).to(tl.int64)
    row = logits + tl.load(asks + 3 * ask).to(tl.int64) * stride
    tiles = tl.program_id(1) * SUMMARIZED + tl.arange(0, SUMMARIZED)
    highest = tl.full([SUMMARIZED, PIECE], -float("inf"), tl.float32)
    keys = tl.full([SUMMARIZED, PIECE], _NO_KEY, tl.int64)
    for first in range(0, width, PIECE):
        tokens, values = read_piece(row, length, tiles, width, first)
        highest = tl.where(values > highest, values, highest)
        keys = tl.maximum(keys, _keys(values, tokens, vocabulary))
    peaks = tl.max(highest, 1)
    bases = tl.where(peaks > -float("inf"), peaks, 0.0)
    masses = tl.zeros([SUMMARIZED, PIECE], tl.float32)
    for first in range(0, width, PIECE):
        tokens, values = read_piece(row, length, tiles, width, first)
        masses += tl.exp(values - bases[:, None])
    tl.store(sums + 2 * ask * TILES + tiles, peaks)
    tl.store(sums + (2 * ask + 1) * TILES + tiles, tl.sum(masses, 1))
    tl.store(leaders + ask * TILES + tiles, tl.max(keys, 1))


@triton.jit(do_not_specialize=["logits", "stride", "length", "vocabulary", "width", "given", "most"])
def _score(logits, stride, length, vocabulary, width, asks, sums, leaders, given, most, logprobs, likeliest):
    """Computes one row's logprob of its token, and then takes the likeliest tokens from their tiles one by one."""
    ask = tl.program_id(0).to(tl.int64)
    row = logits + tl.load(asks + 3 * ask).to(tl.int64) * stride
    tiles = tl.arange(0, TILES)
    inside = tiles * width < length
    peaks = tl.load(sums + 2 * ask * TILES + tiles, mask=inside, other=-float("inf"))
    masses = tl.load(sums + (2 * ask + 1) * TILES + tiles, mask=inside, other=0.0)
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    own = tl.maximum(tl.load(given + tl.load(asks + 3 * ask + 1)), 0)
    logprobs += ask * (1 + most)
    tl.store(logprobs, tl.load(row + own) - peak - log_total)

    keys = tl.load(leaders + ask * TILES + tiles, mask=inside, other=_NO_KEY)
    for place in range(tl.load(asks + 3 * ask + 2)):
        key = tl.max(keys)
        token = (key & NO_TOKEN).to(tl.int32) ^ NO_TOKEN
        tl.store(likeliest + ask * most + place, token)
        tl.store(logprobs + 1 + place, from_ordered((key >> 32).to(tl.int32)) - peak - log_total)
        tile = token // width
        rest = tl.full([1, PIECE], _NO_KEY, tl.int64)
        for first in range(0, width, PIECE):
            tokens, values = read_piece(row, length, tile + tl.arange(0, 1), width, first)
            others = _keys(values, tokens, vocabulary)
            rest = tl.maximum(rest, tl.where(others < key, others, _NO_KEY))
        keys = tl.where(tiles == tile, tl.max(rest), keys)


def score(logits: torch.Tensor, vocabulary: int, tokens: torch.Tensor, asked: list[Scored]) -> list[torch.Tensor]:
    """Computes each logprob, with its alternatives, of which there are at most `vocabulary`. `tokens` are int32.

    The token -1 is scored as token 0. `read_scores` is the host's half, so that the results can share a transfer.
    """
    length = logits.shape[1]
    most = max(1, *(each.alternatives for each in asked))
    asks = upload(torch.from_numpy(np.array(asked, np.int32)), logits.device)
    sums = logits.new_empty((len(asked), 2, TILES.value))
    leaders = logits.new_empty((len(asked), TILES.value), dtype=torch.int64)
    logprobs = logits.new_empty((len(asked), 1 + most))
    likeliest = logits.new_empty((len(asked), most), dtype=torch.int32)
    rows = logits, logits.stride(0), length, vocabulary, tile_width(length)
    _summarize_scores[len(asked), summary_programs(length)](*rows, asks, sums, leaders, num_warps=8)
    _score[(len(asked),)](*rows, asks, sums, leaders, tokens, most, logprobs, likeliest)
    return [logprobs, likeliest]


def read_scores(scores: list[Any], asked: list[Scored]) -> list[Logprob]:
    """Makes logprobs of what `score` gave, once it is downloaded."""
    return [
        Logprob.of(logprobs[0], zip(tokens[: each.alternatives], logprobs[1:], strict=False))
        for logprobs, tokens, each in zip(*scores, asked, strict=True)
    ]
