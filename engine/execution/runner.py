"""Executes a step on any device: the model over all its works, and then scoring and sampling."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from engine.execution.executor import Executor
from engine.execution.sampler import plan_draw
from engine.execution.step import SCORED_ROWS, Drawn, StepInput, Work, WorkResult
from engine.kernels.batch import ImageRows, Span
from engine.kernels.interface import Draw, LaterScores
from engine.sampling import Logprob
from engine.structured.constraint import Constraint
from engine.structured.matchers import GrammarError

Constraints = Mapping[int, Mapping[int, Constraint]]  # by request and then by choice, where there are any

_NOT_FINITE = "The model's logits are not finite numbers, so no token can be chosen."


@dataclass(slots=True, eq=False)
class _Choice:
    """One choice that draws in this step, from its first row of logits on."""

    work: Work
    index: int
    row: int
    constraint: Constraint | None
    result: WorkResult

    def draws(self, depth: int, vocabulary: int, ahead: bool) -> list[Draw]:
        """The draw that follows its first `depth` drafts, or with `ahead` the draws of all its rows at once.

        A row after a draft matters only if that draft is accepted, and then all that its draw depends on is known.
        A constraint is the exception: its next mask needs the last token.
        """
        work = self.work
        mask = None
        if self.constraint:
            started = time.perf_counter()
            try:
                mask = self.constraint.mask(work.generated + depth)
            except GrammarError as error:
                self._fail_grammar(error)
                return []
            self.result.mask_seconds += time.perf_counter() - started
        depths = range(len(work.drafts) + 1) if ahead and not self.constraint else [depth]
        return [plan_draw(work, self.index, at, self.row + at, vocabulary, mask) for at in depths]

    def take(self, token: int, logprob: Logprob | None) -> bool:
        """Keeps the token, and tells whether the choice goes on to its next row."""
        if token < 0:
            self.result.error = _NOT_FINITE
            return False
        drawn = self.result.drawn[self.index]
        drawn.tokens.append(token)
        if logprob:
            drawn.logprobs.append(logprob)
        if self.constraint:
            try:
                drawn.complete = self.constraint.advance(token)
            except GrammarError as error:
                self._fail_grammar(error)
        was_drafted = self.work.drafts[: len(drawn.tokens)] == drawn.tokens
        return was_drafted and not (drawn.complete or self.result.error or token in self.work.sampling.stop_token_ids)

    def _fail_grammar(self, error: GrammarError) -> None:
        self.result.error = str(error)
        self.result.callers_fault = True


class _ScoredPrompt(NamedTuple):
    """A work whose prompt's logprobs are asked for."""

    work: Work
    result: WorkResult
    place: int  # of its first row among the wanted ones


class _Wanted(NamedTuple):
    """The rows of a step whose hidden state is needed, and what for."""

    rows: list[int]  # of the batch
    prompts: list[_ScoredPrompt]
    drawing: list[int]  # the places among `rows` of those that are drawn from
    choices: list[_Choice]


class Runner:
    """Turns a step's works into spans for the executor, and the hidden rows that it returns into results."""

    def __init__(self, executor: Executor, features: Mapping[bytes, torch.Tensor]) -> None:
        """`features` maps the key of each image that a step reaches to the tower's output. The runner only reads it."""
        self._executor = executor
        self._features = features
        self._scored_pieces = 0

    @property
    def progress(self) -> int:
        """A count that grows throughout a step, also while a long prompt is scored. Any thread may read it."""
        return self._executor.progress + self._scored_pieces

    def execute(self, step: StepInput, constraints: Constraints) -> list[WorkResult]:
        """Computes the step, and returns a result for each of its works. It advances the constraints that it uses."""
        executor = self._executor
        executor.copy_blocks(step.copies)
        works = executor.fill_drafts(step.works)
        results = [WorkResult({choice: Drawn() for choice in work.choices}) for work in works]
        wanted = _wanted_rows(works, results, constraints)
        hidden = executor.forward([self._span(work) for work in works], wanted.rows)

        scores = [
            (prompt.result, later_scores)
            for prompt in wanted.prompts
            for later_scores in self._score(hidden[prompt.place :], prompt.work)
        ]
        if wanted.drawing:
            drawn_from = hidden[wanted.drawing] if wanted.prompts else hidden
            self._draw(executor.logits(drawn_from), wanted.choices)
        else:
            executor.wait()  # prompts are paced by the time that a step takes
        for result, later_scores in scores:
            logprobs = later_scores()
            result.prompt_logprobs += logprobs
            if not all(math.isfinite(logprob.value) for logprob in logprobs):
                result.error = _NOT_FINITE
        return results

    def _span(self, work: Work) -> Span:
        view = work.images
        images = tuple(
            ImageRows(run.positions.start, self._features[run.key][run.row : run.row + len(run.positions)])
            for run in view.runs
        )
        tokens = work.tokens + work.drafts
        return Span(tokens, work.start, work.tables, work.adapter, images, view.together, view.shift, view.axes)

    def _score(self, hidden: torch.Tensor, work: Work) -> Iterator[LaterScores]:
        """Starts on the logprobs of a work's prompt, a few rows at a time, since each row of logits is large."""
        executor = self._executor
        for first in range(0, len(work.scored), SCORED_ROWS):
            tokens = work.scored[first : first + SCORED_ROWS]
            logits = executor.logits(hidden[first : first + len(tokens)])
            self._scored_pieces += 1
            ranks = _ranks(logits, executor.vocabulary, tokens) if work.sampling.prompt_ranks else None
            scores = executor.score(logits, tokens, work.sampling.prompt_logprobs or 0)
            yield scores if ranks is None else partial(_with_ranks, scores, ranks)

    def _draw(self, logits: torch.Tensor, choices: list[_Choice]) -> None:
        """Draws in rounds. A choice goes on to its next row only if the token that it drew is its draft."""
        vocabulary = self._executor.vocabulary
        ahead = self._executor.draws_ahead
        depth = 0
        while choices:
            asked = [(choice, draw) for choice in choices for draw in choice.draws(depth, vocabulary, ahead)]
            if not asked:
                return
            answers = self._executor.draw(logits, [draw for _, draw in asked])
            going_on = dict(asked)  # as an ordered set of the choices
            for (choice, _), (token, logprob) in zip(asked, answers, strict=True):
                if choice in going_on and not choice.take(token, logprob):
                    del going_on[choice]
            choices = list(going_on)
            depth += 1


def _wanted_rows(works: list[Work], results: list[WorkResult], constraints: Constraints) -> _Wanted:
    """Finds the rows that score a prompt or draw a token, in a batch that has the works end to end."""
    rows: list[int] = []
    prompts: list[_ScoredPrompt] = []
    drawing: list[int] = []
    choices: list[_Choice] = []
    first_row = 0
    for work, result in zip(works, results, strict=True):
        if work.scored:
            prompts.append(_ScoredPrompt(work, result, place=len(rows)))
            first_scored = first_row + work.scored_from - work.start
            rows += range(first_scored, first_scored + len(work.scored))
        if work.choices:
            own_constraints = constraints.get(work.request, {})
            choices += [_Choice(work, i, len(drawing), own_constraints.get(i), result) for i in work.choices]
            last_token = first_row + len(work.tokens) - 1
            drawn_rows = 1 + len(work.drafts)
            drawing += range(len(rows), len(rows) + drawn_rows)
            rows += range(last_token, last_token + drawn_rows)
        first_row += len(work.tokens) + len(work.drafts)
    return _Wanted(rows, prompts, drawing, choices)


def _ranks(logits: torch.Tensor, vocabulary: int, tokens: list[int]) -> torch.Tensor:
    """The place of each row's token among the first `vocabulary` logits, from 1 for the likeliest."""
    own = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    return (logits[:, :vocabulary] > own).sum(1) + 1


def _with_ranks(scores: LaterScores, ranks: torch.Tensor) -> list[Logprob]:
    return [Logprob(each.value, each.packed_top, rank) for each, rank in zip(scores(), ranks.tolist(), strict=True)]
