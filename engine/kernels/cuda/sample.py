"""Draws and scores tokens on the device, with the reference back end's random numbers. Nothing here waits for it."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.cuda.transfer import upload
from engine.kernels.interface import Draw
from engine.sampling import Logprob

_BLOCK = 4096
# A draw as the kernel reads it, in words of four bytes.
_FIELDS = np.dtype(
    [("row", "i4"), ("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("key", "u8")]
)


@triton.jit
def _mix(bits, word):
    """Hashes 32 bits of the key into each token's bits."""
    bits = (bits ^ word.to(tl.uint32, bitcast=True)) * 0x9E3779B1
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    return bits ^ (bits >> 13)


@triton.jit
def _noise(tokens, low, high):
    """Returns each token's exponential noise, -log(1 - u).

    The small values decide a draw, and 1 - u would lose their digits, so they take the series.
    """
    count = (_mix(_mix(tokens.to(tl.uint32), low), high) >> 1).to(tl.int32)
    u = (count.to(tl.float32) + 0.5) * 4.656612873077393e-10
    rest = ((0x7FFFFFFF - count).to(tl.float32) + 0.5) * 4.656612873077393e-10
    return tl.where(u < 0.05, u * (1 + u * (0.5 + u * (1 / 3 + u * (0.25 + u * 0.2)))), -tl.log(rest))


@triton.jit
def _weights(row, tokens, vocabulary, peak, temperature):
    return tl.exp((tl.load(row + tokens, mask=tokens < vocabulary, other=-float("inf")) - peak) / temperature)


@triton.jit
def _first_best(values, tokens):
    """Returns the largest value, and the lowest token that has it."""
    best = tl.max(values, 0)
    return best, tl.min(tl.where(values == best, tokens, 0x7FFFFFFF), 0)


@triton.jit(do_not_specialize=["ranked_stride"])
def _sample(logits, stride, vocabulary: tl.constexpr, words, floats, ranked, ranked_stride, out, block: tl.constexpr):
    """Draws one token: the one whose weight, over its own noise, is the largest.

    Top-p needs no sort. A winner outside the nucleus rules out all that weigh no more, and the rest are drawn from
    again.
    """
    draw = tl.program_id(0)
    words += 7 * draw
    floats += 7 * draw
    row = logits + tl.load(words).to(tl.int64) * stride
    temperature = tl.load(floats + 1)
    lanes = tl.arange(0, block)

    peaks = tl.full([block], -float("inf"), tl.float32)
    leaders = lanes
    broken = tl.zeros([block], tl.int32)
    for first in range(0, vocabulary, block):
        values = tl.load(row + first + lanes, mask=first + lanes < vocabulary, other=-float("inf"))
        broken |= (values != values).to(tl.int32)
        leaders = tl.where(values > peaks, first + lanes, leaders)
        peaks = tl.where(values > peaks, values, peaks)
    peak, token = _first_best(peaks, leaders)

    if (tl.max(broken, 0) > 0) | (peak == -float("inf")):
        token = tl.full([], -1, tl.int32)
    elif (temperature > 0) & (peak < float("inf")):
        top_k, top_p, min_p = tl.load(words + 2), tl.load(floats + 3), tl.load(floats + 4)
        low, high = tl.load(words + 5), tl.load(words + 6)
        last = tl.load(ranked + draw * ranked_stride + top_k - 1, mask=top_k > 0, other=-float("inf"))
        floor = tl.exp((last - peak) / temperature)
        beaten = tl.zeros([], tl.float32)
        while beaten < 1:
            scores = tl.full([block], -1.0, tl.float32)
            held = tl.zeros([block], tl.float32)
            masses = tl.zeros([block], tl.float32)
            winners = lanes
            for first in range(0, vocabulary, block):
                weights = _weights(row, first + lanes, vocabulary, peak, temperature)
                weights = tl.where(weights >= floor, weights, 0.0)
                masses += weights
                score = weights / _noise(first + lanes, low, high)
                better = (weights > beaten) & (weights >= min_p) & (score > scores)
                scores = tl.where(better, score, scores)
                held = tl.where(better, weights, held)
                winners = tl.where(better, first + lanes, winners)
            best, winner = _first_best(scores, winners)
            weight = tl.max(tl.where(winners == winner, held, 0.0), 0)
            heavier = tl.zeros([block], tl.float32)
            if top_p < 1:
                for first in range(0, vocabulary, block):
                    others = _weights(row, first + lanes, vocabulary, peak, temperature)
                    heavier += tl.where(others > weight, others, 0.0)
            # The likeliest token is always in. It stands if no other is.
            kept = (best >= 0) & ((weight >= 1) | (tl.sum(heavier, 0) < top_p * tl.sum(masses, 0)))
            token = tl.where(kept, winner, token)
            beaten = tl.where(kept | (best < 0), 1.0, weight)
    tl.store(out + draw, token)


def sample(logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> torch.Tensor:
    """Returns a token for each draw, ignoring any adjustment, as int32 on the device."""
    records = []
    for draw in draws:
        top_k = draw.top_k if draw.top_k < vocabulary else 0  # one that keeps every token is off
        records.append((draw.row, draw.temperature, top_k, draw.top_p, draw.min_p, draw.key))
    fields = np.array(records, _FIELDS)
    words = upload(torch.from_numpy(fields.view(np.int32).reshape(-1, 7)), logits.device)
    ranked = logits  # never read without a top-k
    if most := int(fields["top_k"].max()):
        ranked = logits[:, :vocabulary].index_select(0, words[:, 0]).topk(most).values
    out = logits.new_empty(len(draws), dtype=torch.int32)
    block = min(_BLOCK, max(512, triton.next_power_of_2(vocabulary)))
    _sample[(len(draws),)](
        logits,
        logits.stride(0),
        vocabulary,
        words,
        words.view(torch.float32),
        ranked,
        most,
        out,
        block,
        num_warps=min(16, block // 128),
    )
    return out


def score(logits: torch.Tensor, vocabulary: int, tokens: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Computes on the device each row's logprob of its token, and the `count` likeliest tokens with theirs.

    The token -1 is scored as token 0. `read_scores` is the host's half, so that the results can share a transfer.
    """
    values = logits.log_softmax(1)
    top = values[:, :vocabulary].topk(min(count, vocabulary))
    return [values.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0], top.indices.int(), top.values]


def read_scores(scores: list[Any], counts: list[int]) -> list[Logprob]:
    """Makes logprobs of what `score` gave, once it is downloaded. Each row has its own count; ties go by token."""
    logprobs = []
    for value, tokens, values, count in zip(*scores, counts, strict=True):
        likeliest = sorted(zip(tokens, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
        logprobs.append(Logprob.of(value, likeliest[:count]))
    return logprobs
