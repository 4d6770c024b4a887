"""Executes a step on any device: the model over all its works, then scoring and sampling."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from cache.storage import SlabStorage
from engine.execution.draft_head import DraftHeadRunner
from engine.execution.draft_model import DraftModelRunner
from engine.execution.sampler import plan_draw
from engine.execution.step import SCORED_ROWS, Drawn, Result, StepInput, Work
from engine.kernels.batch import Batch, ImageRows, Span
from engine.kernels.interface import Backend, Draw, LaterScores
from engine.models.interface import Model
from engine.sampling import Logprob
from engine.structured.constraint import Constraint
from engine.structured.matchers import GrammarError

_NOT_FINITE = "The model's logits are not finite numbers, so no token can be chosen."


@dataclass(slots=True, eq=False)
class _Choice:
    """One choice that draws in this step, from its first row of logits on."""

    work: Work
    index: int
    row: int
    constraint: Constraint | None
    result: Result

    def draws(self, depth: int, vocabulary: int, ahead: bool) -> list[Draw]:
        """A row after a draft matters only if that draft is accepted, and then all that its draw depends on is known.

        So with `ahead` every row is drawn at once. A constraint is the exception: its next mask needs the last token.
        """
        mask, work = None, self.work
        if self.constraint:
            started = time.perf_counter()
            try:
                mask = self.constraint.mask(work.generated + depth)
            except GrammarError as error:
                self.result.error, self.result.callers_fault = str(error), True
                return []
            self.result.mask_seconds += time.perf_counter() - started
        depths = range(len(work.drafts) + 1) if ahead and not self.constraint else [depth]
        return [plan_draw(work, self.index, at, self.row + at, vocabulary, mask) for at in depths]

    def take(self, token: int, logprob: Logprob | None) -> bool:
        """Keeps the token, and tells whether the choice goes on to its next row."""
        drawn = self.result.drawn[self.index]
        if token < 0:
            self.result.error = _NOT_FINITE
            return False
        drawn.tokens.append(token)
        drawn.logprobs += [logprob] if logprob else []
        if self.constraint:
            try:
                drawn.complete = self.constraint.advance(token)
            except GrammarError as error:
                self.result.error, self.result.callers_fault = str(error), True
        guessed = self.work.drafts[: len(drawn.tokens)] == drawn.tokens
        return guessed and not (drawn.complete or self.result.error or token in self.work.sampling.stop_token_ids)


class Runner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        storage: SlabStorage,
        vocabulary: int,
        drafter: DraftModelRunner | DraftHeadRunner | None,
    ) -> None:
        """Tokens from `vocabulary` up are never drawn."""
        self.scored_chunks = 0
        self.constraints: dict[int, dict[int, Constraint]] = {}  # by request and choice, where there are any
        self.features: dict[bytes, torch.Tensor] = {}  # of images, by their keys
        self._model, self._backend, self._storage = model, backend, storage
        self._vocabulary, self._drafter = vocabulary, drafter

    def execute(self, step: StepInput) -> list[Result]:
        for source, target in step.copies:
            self._storage.copy(source, target)
        works = self._drafter.fill(step.works) if self._drafter else step.works
        batch = Batch(list(map(self._span, works)), self._storage)

        rows: list[int] = []  # of the batch, whose hidden state is wanted
        scoring: list[tuple[int, Work, Result]] = []  # each after its first place in `rows`
        drawing: list[int] = []  # places in `rows`
        choices: list[_Choice] = []
        results = [Result({choice: Drawn() for choice in work.choices}) for work in works]
        for work, result, first_row in zip(works, results, batch.first_rows, strict=False):
            if work.scored:
                scoring.append((len(rows), work, result))
                first = first_row + work.scored_from - work.start
                rows += range(first, first + len(work.scored))
            if work.choices:
                constraints, last = self.constraints.get(work.request, {}), first_row + len(work.tokens) - 1
                choices += [_Choice(work, i, len(drawing), constraints.get(i), result) for i in work.choices]
                drawing += range(len(rows), len(rows) + len(work.drafts) + 1)
                rows += range(last, last + len(work.drafts) + 1)

        hidden = self._model.forward(batch, rows)
        scores = [(result, later) for place, work, result in scoring for later in self._score(hidden[place:], work)]
        if drawing:
            self._draw(self._model.logits(hidden[drawing] if scoring else hidden), choices)
        else:
            self._backend.wait()  # prompts are paced by the time that a step takes
        for result, later in scores:
            result.prompt_logprobs += (found := later())
            if not all(math.isfinite(logprob.value) for logprob in found):
                result.error = _NOT_FINITE
        return results

    def _span(self, work: Work) -> Span:
        runs = work.images.runs
        images = tuple(ImageRows(own.start, self.features[key][row : row + len(own)]) for key, row, own in runs)
        return Span(work.tokens + work.drafts, work.start, work.tables, work.adapter, images, *work.images[1:])

    def _score(self, hidden: torch.Tensor, work: Work) -> Iterator[LaterScores]:
        for first in range(0, len(work.scored), SCORED_ROWS):
            tokens = work.scored[first : first + SCORED_ROWS]
            logits = self._model.logits(hidden[first : first + len(tokens)])
            self.scored_chunks += 1
            ranks = _ranks(logits[:, : self._vocabulary], logits, tokens) if work.sampling.prompt_ranks else None
            scores = self._backend.score(logits, self._vocabulary, tokens, work.sampling.prompt_logprobs or 0)
            yield scores if ranks is None else partial(_with_ranks, scores, ranks)

    def _draw(self, logits: torch.Tensor, choices: list[_Choice]) -> None:
        """Draws in rounds. A choice goes on to its next row only if the token that it drew is its draft."""
        depth, backend, vocabulary = 0, self._backend, self._vocabulary
        while asked := [
            (each, draw) for each in choices for draw in each.draws(depth, vocabulary, backend.draws_ahead)
        ]:
            going, answers = dict(asked), backend.draw(logits, vocabulary, [draw for _, draw in asked])
            for (choice, _), answer in zip(asked, answers, strict=True):
                if choice in going and not choice.take(*answer):
                    del going[choice]
            choices, depth = list(going), depth + 1


def _ranks(rivals: torch.Tensor, logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    own = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    return (rivals > own).sum(1) + 1


def _with_ranks(scores: LaterScores, ranks: torch.Tensor) -> list[Logprob]:
    return [Logprob(each.value, each.packed_top, rank) for each, rank in zip(scores(), ranks.tolist(), strict=True)]
