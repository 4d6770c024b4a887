"""Logprobs in two halves, so that they can share a transfer: the device's, and the host's."""

from typing import Any

import torch

from engine.sampling import Logprob


def score(logits: torch.Tensor, vocabulary: int, tokens: torch.Tensor, count: int) -> list[torch.Tensor]:
    """For each row: its token's logprob, and the `count` likeliest tokens with theirs. -1 is scored as token 0."""
    values = logits.log_softmax(1)
    top = values[:, :vocabulary].topk(min(count, vocabulary))
    return [values.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0], top.indices.int(), top.values]


def read_scores(scores: list[Any], counts: list[int]) -> list[Logprob]:
    """From what `score` gave, once it is downloaded. Each row keeps its own count, and equals go by token."""
    return [
        Logprob.of(value, sorted(zip(tokens, values, strict=True), key=lambda pair: (-pair[1], pair[0]))[:count])
        for value, tokens, values, count in zip(*scores, counts, strict=True)
    ]
