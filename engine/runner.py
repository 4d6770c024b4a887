"""Executes a schedule: the model over all its windows, then scoring and sampling."""

import math

import torch

from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend
from engine.models.interface import Model
from engine.sampler import Sampler, Turn
from engine.scheduler import Schedule
from engine.sequence import Drawn, Result, Window

_SCORED_ROWS = 64  # of a prompt's logits at a time
_NOT_FINITE = "The model's logits are not finite numbers, so no token can be chosen."


class Runner:
    def __init__(self, model: Model, backend: Backend, storage: SlabStorage, vocabulary: int) -> None:
        self._model = model
        self._backend = backend
        self._storage = storage
        self._sampler = Sampler(backend, vocabulary)

    def execute(self, schedule: Schedule) -> list[Result]:
        windows = schedule.windows
        for source, target in schedule.copies:
            self._storage.copy(source, target)
        batch = Batch([Span(w.tokens, w.start, w.sequence.holding.tables) for w in windows], self._storage)

        rows: list[int] = []  # of the batch, whose hidden state is wanted
        scoring: list[tuple[int, Window, Result]] = []  # with the window's first place in `rows`
        drawing: list[tuple[int, Window, Result]] = []
        results = [Result() for _ in windows]
        for window, result, first_row in zip(windows, results, batch.first_rows, strict=False):
            if positions := _to_score(window):
                scoring.append((len(rows), window, result))
                rows += (first_row + position - window.start for position in positions)
            if window.draws:
                drawing.append((len(rows), window, result))
                rows.append(first_row + window.end - 1 - window.start)

        hidden = self._model.forward(batch, rows)
        for place, window, result in scoring:
            self._score(hidden[place:], window, result)
        if drawing:
            logits = self._model.logits(hidden[[place for place, _, _ in drawing]] if scoring else hidden)
            self._draw(logits, [(window, result) for _, window, result in drawing])
        return results

    def _score(self, hidden: torch.Tensor, window: Window, result: Result) -> None:
        sequence, positions = window.sequence, _to_score(window)
        count = sequence.sampling.prompt_logprobs or 0
        for first in range(0, len(positions), _SCORED_ROWS):
            chunk = positions[first : first + _SCORED_ROWS]
            logits = self._model.logits(hidden[first : first + len(chunk)])
            asks = [(row, sequence.tokens[position + 1], count) for row, position in enumerate(chunk)]
            result.prompt_logprobs += self._backend.logprobs(logits, self._sampler.vocabulary, asks)
        if not all(math.isfinite(logprob.value) for logprob in result.prompt_logprobs):
            result.error = _NOT_FINITE

    def _draw(self, logits: torch.Tensor, drawing: list[tuple[Window, Result]]) -> None:
        turns: list[Turn] = []
        results: list[Result] = []
        for row, (window, result) in enumerate(drawing):
            for sequence in (window.sequence, *window.sequence.followers):
                result.drawn[sequence] = Drawn()
                turns.append(Turn(row, sequence, result.drawn[sequence].tokens))
                results.append(result)
        asks, asking = [], []
        for turn, result, token in zip(turns, results, self._sampler.draw(logits, turns), strict=True):
            if token < 0:
                result.error = _NOT_FINITE
                continue
            turn.fresh.append(token)
            if (count := turn.sequence.sampling.logprobs) is not None:
                asks.append((turn.row, token, count))
                asking.append(result.drawn[turn.sequence])
        if asks:
            for drawn, logprob in zip(asking, self._backend.logprobs(logits, self._sampler.vocabulary, asks)):
                drawn.logprobs.append(logprob)


def _to_score(window: Window) -> range:
    unscored = window.sequence.unscored
    return range(max(unscored.start, window.start), min(unscored.stop, window.end))
