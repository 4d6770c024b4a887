"""Executes a schedule: the model over all its windows, then scoring and sampling."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from cache.storage import SlabStorage
from engine.execution.sampler import Sampler, Turn
from engine.execution.step import SCORED_ROWS
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend
from engine.models.interface import Model
from engine.scheduling.scheduler import Schedule
from engine.scheduling.sequence import Drawn, Result, Sequence, Window
from engine.speculation.draft_model import ModelDrafter
from engine.structured.matchers import GrammarError

_NOT_FINITE = "The model's logits are not finite numbers, so no token can be chosen."
Scoring = tuple[int, Window, Result]  # a prompt to score, after its first row of the hidden state


class Entrant(NamedTuple):
    """A sequence that draws in this step, from its first row of logits on."""

    row: int
    sequence: Sequence
    drafts: list[int]
    result: Result

    @property
    def drawn(self) -> Drawn:
        return self.result.drawn[self.sequence]

    def turn(self, depth: int) -> Turn | None:
        constraint = self.sequence.constraint
        try:
            mask = constraint.mask(self.sequence.generated + depth) if constraint else None
        except GrammarError as error:
            self.result.error, self.result.callers_fault = str(error), True
            return None
        return Turn(self.row + depth, self.sequence, self.drawn.tokens, mask)

    def take(self, token: int, depth: int) -> bool:
        """Keeps the token, and tells whether the sequence goes on to its next row."""
        if token < 0:
            self.result.error = _NOT_FINITE
            return False
        self.drawn.tokens.append(token)
        if constraint := self.sequence.constraint:
            try:
                constraint.advance(token)
            except GrammarError as error:
                self.result.error, self.result.callers_fault = str(error), True
            if constraint.complete or self.result.error:
                return False
        return self.drafts[depth : depth + 1] == [token] and token not in self.sequence.sampling.stop_token_ids


class Runner:
    def __init__(
        self, model: Model, backend: Backend, storage: SlabStorage, vocabulary: int, drafter: ModelDrafter | None
    ) -> None:
        self.scored_chunks = 0
        self._model = model
        self._drafter = drafter
        self._backend = backend
        self._storage = storage
        self._sampler = Sampler(backend, vocabulary)

    def execute(self, schedule: Schedule) -> list[Result]:
        windows = schedule.windows
        for source, target in schedule.copies:
            self._storage.copy(source, target)
        if self._drafter is not None:
            self._drafter.fill(windows)
        batch = Batch([Span(w.tokens, w.start, w.sequence.holding.tables) for w in windows], self._storage)

        rows: list[int] = []  # of the batch, whose hidden state is wanted
        scoring: list[Scoring] = []
        drawing: list[int] = []  # places in `rows`
        entrants: list[Entrant] = []
        results = [Result() for _ in windows]
        for window, result, first_row in zip(windows, results, batch.first_rows, strict=False):
            origin = first_row - window.start
            if positions := _to_score(window):
                scoring.append((len(rows), window, result))
                rows += range(origin + positions.start, origin + positions.stop)
            if window.draws:
                for sequence in (window.sequence, *window.sequence.followers):
                    result.drawn[sequence] = Drawn()
                    entrants.append(Entrant(len(drawing), sequence, window.drafts, result))
                drawing += range(len(rows), len(rows) + len(window.drafts) + 1)
                rows += range(origin + window.known_end - 1, origin + window.end)

        self._conclude(self._model.forward(batch, rows), scoring, drawing, entrants)
        return results

    def _conclude(
        self, hidden: torch.Tensor, scoring: list[Scoring], drawing: list[int], entrants: list[Entrant]
    ) -> None:
        for place, window, result in scoring:
            count = window.sequence.sampling.prompt_logprobs or 0
            for logits, tokens in self._prompt_logits(hidden[place:], window):
                asks = [(row, token, count) for row, token in enumerate(tokens)]
                result.prompt_logprobs += self._backend.logprobs(logits, self._sampler.vocabulary, asks)
            check_scores(result)
        if drawing:
            logits = self._model.logits(hidden[drawing] if scoring else hidden)
            self._draw(logits, entrants)
            self._add_logprobs(logits, entrants)

    def _prompt_logits(self, hidden: torch.Tensor, window: Window) -> Iterator[tuple[torch.Tensor, list[int]]]:
        """A few rows at a time, with the token that follows each."""
        positions = _to_score(window)
        for first in range(0, len(positions), SCORED_ROWS):
            chunk = positions[first : first + SCORED_ROWS]
            logits = self._model.logits(hidden[first : first + len(chunk)])
            self.scored_chunks += 1
            yield logits, window.sequence.tokens[chunk.start + 1 : chunk.stop + 1]

    def _draw(self, logits: torch.Tensor, entrants: list[Entrant]) -> None:
        """Draws in rounds. A sequence goes on to its next row only if the token that it drew is its draft."""
        depth = 0
        while entrants:
            turns = [(entrant, turn) for entrant in entrants if (turn := entrant.turn(depth))]
            tokens = self._sampler.draw(logits, [turn for _, turn in turns])
            entrants = [e for (e, _), token in zip(turns, tokens, strict=True) if e.take(token, depth)]
            depth += 1

    def _add_logprobs(self, logits: torch.Tensor, entrants: list[Entrant]) -> None:
        asks = [
            (entrant.drawn, (row, token, count))
            for entrant in entrants
            if (count := entrant.sequence.sampling.logprobs) is not None
            for row, token in enumerate(entrant.drawn.tokens, entrant.row)
        ]
        answers = self._backend.logprobs(logits, self._sampler.vocabulary, [ask for _, ask in asks])
        for (drawn, _), logprob in zip(asks, answers, strict=True):
            drawn.logprobs.append(logprob)


def check_scores(result: Result) -> None:
    if not all(math.isfinite(logprob.value) for logprob in result.prompt_logprobs):
        result.error = _NOT_FINITE


def _to_score(window: Window) -> range:
    unscored = window.sequence.unscored
    return range(max(unscored.start, window.start), min(unscored.stop, window.end))
