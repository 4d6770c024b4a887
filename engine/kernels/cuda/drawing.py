"""Launches a step's draws and scores, and brings all their results back in one transfer."""

import numpy as np
import torch

from engine.kernels.cuda.adjust import adjusted
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.sample import sample
from engine.kernels.cuda.score import Scored, read_scores, score
from engine.kernels.cuda.transfer import Readback, mark, upload
from engine.kernels.interface import Draw, LaterScores, StartedDraws, StepEnd
from engine.sampling import Logprob

_ADJUSTED_ROWS = 64  # at a time, which bounds the copies of logits however many choices draw


class Drawing:
    """The part of `CudaBackend` that turns logits into results on the host. Its methods are those of `Backend`."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._readback = Readback(card)
        self._step_start: torch.cuda.Event | None = None

    def start_draws(self, logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> StartedDraws:
        tokens = _sample(logits, vocabulary, draws)
        read_tokens = self._readback.add([tokens])
        asked = [
            Scored(draw.row, place, min(draw.logprobs, vocabulary))
            for place, draw in enumerate(draws)
            if draw.logprobs is not None
        ]
        read_logprobs = self._score(logits, vocabulary, tokens, asked)

        def read() -> list[tuple[int, Logprob | None]]:
            [drawn] = read_tokens()
            logprobs = {each.place: logprob for each, logprob in zip(asked, read_logprobs(), strict=True)}
            return [(token, logprobs.get(place)) for place, token in enumerate(drawn)]

        return StartedDraws(tokens, read)

    def score(self, logits: torch.Tensor, vocabulary: int, tokens: list[int], count: int) -> LaterScores:
        given = upload(torch.from_numpy(np.array(tokens, np.int32)), logits.device)
        asked = [Scored(row, row, min(count, vocabulary)) for row in range(len(tokens))]
        return self._score(logits, vocabulary, given, asked)

    def send_results(self) -> None:
        self._readback.send()

    def begin_step(self) -> None:
        self._step_start = mark(self._card, timed=True)

    def end_step(self) -> StepEnd:
        self._readback.send()
        start = self._step_start
        end = mark(self._card, timed=True)

        def wait() -> float | None:
            if start is None or end is None:
                return None
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return wait

    def _score(self, logits: torch.Tensor, vocabulary: int, tokens: torch.Tensor, asked: list[Scored]) -> LaterScores:
        if not asked:
            return list
        later = self._readback.add(score(logits, vocabulary, tokens, asked))
        return lambda: read_scores(later(), asked)


def _sample(logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> torch.Tensor:
    """Returns a token for each draw, on the device. Where any has an adjustment, it draws from copies of the rows."""
    if not any(draw.adjustment for draw in draws):
        return sample(logits, vocabulary, draws)
    parts = []
    for first in range(0, len(draws), _ADJUSTED_ROWS):
        part = draws[first : first + _ADJUSTED_ROWS]
        moved = [Draw(row, *draw[1:]) for row, draw in enumerate(part)]
        parts.append(sample(adjusted(logits, vocabulary, part), vocabulary, moved))
    return parts[0] if len(parts) == 1 else torch.cat(parts)
