"""Launches a step on any device: any drafts, the model over all its works, and the logits that score and draw."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace

from engine.execution.executor import Executor
from engine.execution.launched_step import LaunchedStep
from engine.execution.step import SCORED_ROWS, StepInput, Work
from engine.execution.unread_tokens import UnreadTokens
from engine.kernels.batch import ImageRows, Span
from engine.kernels.interface import LaterScores
from engine.sampling import Logprob


class _Wanted(NamedTuple):
    """The rows of a step whose hidden state is needed, and what for. The mappings go by a work's place in the step."""

    rows: list[int]  # of the batch
    scored: dict[int, int]  # the place among `rows` of a prompt's first scored row
    drawing: list[slice]  # the runs of `rows` that are drawn from
    first_drawn: dict[int, int]  # the place among all those of a work's first


class Runner:
    """Turns a step's works into spans for the executor, and the hidden rows that it returns into logits."""

    def __init__(self, executor: Executor, features: Mapping[bytes, torch.Tensor]) -> None:
        """`features` maps the key of each image that a step reaches to the tower's output. The runner only reads it."""
        self._executor = executor
        self._features = features
        self._scored_pieces = 0

    @property
    def progress(self) -> int:
        """A count that grows throughout a step, also while a long prompt is scored. Any thread may read it."""
        return self._executor.progress + self._scored_pieces

    def launch(self, step: StepInput, before: LaunchedStep | None) -> LaunchedStep:
        """Launches all of the step but its draws. `before` is the step in flight that draws any awaited tokens."""
        executor = self._executor
        unread = executor.begin_step()
        executor.copy_blocks(step.copies)
        works = executor.fill_drafts(_with_awaited_tokens(step.works, before, unread), unread)
        if any(work.draws_need_drafts for work in works):
            executor.send_results()  # now, so that reading the drafts does not wait for the model's pass
        wanted = _wanted_rows(works)
        hidden = executor.forward([self._span(work) for work in works], wanted.rows, unread)

        scores = [
            (place, later_scores)
            for place, first in wanted.scored.items()
            for later_scores in self._score(hidden[first:], works[place])
        ]
        logits = None
        if wanted.drawing:
            logits = executor.logits(torch.cat([hidden[run] for run in wanted.drawing]) if scores else hidden)
        return LaunchedStep(
            executor=executor, works=works, unread=unread, logits=logits, first_rows=wanted.first_drawn, scores=scores
        )

    def _span(self, work: Work) -> Span:
        view = work.images
        images: tuple[ImageRows, ...] = ()
        if view.runs:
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


def _with_awaited_tokens(works: list[Work], before: LaunchedStep | None, unread: UnreadTokens) -> list[Work]:
    """The works, where each that awaits its token refers to the draw that makes it."""
    if before is None or not any(work.awaits_token for work in works):
        return works.copy()
    drawn = before.hand_on(unread)
    # A choice whose grammar has failed has drawn nothing, and ends when that step is committed.
    return [
        replace(work, tokens=[drawn.get((work.request, work.choices[0]), 0)]) if work.awaits_token else work
        for work in works
    ]


def _wanted_rows(works: list[Work]) -> _Wanted:
    """Finds the rows that score a prompt or draw a token, in a batch that has the works end to end."""
    rows: list[int] = []
    scored: dict[int, int] = {}
    drawing: list[slice] = []
    first_drawn: dict[int, int] = {}
    first_row = 0
    drawn_rows = 0
    for place, work in enumerate(works):
        if work.scored:
            scored[place] = len(rows)
            first_scored = first_row + work.scored_from - work.start
            rows += range(first_scored, first_scored + len(work.scored))
        if work.choices:
            first_drawn[place] = drawn_rows
            last_token = first_row + len(work.tokens) - 1
            own_rows = 1 + len(work.drafts)
            drawing.append(slice(len(rows), len(rows) + own_rows))
            rows += range(last_token, last_token + own_rows)
            drawn_rows += own_rows
        first_row += len(work.tokens) + len(work.drafts)
    return _Wanted(rows, scored, drawing, first_drawn)


def _ranks(logits: torch.Tensor, vocabulary: int, tokens: list[int]) -> torch.Tensor:
    """The place of each row's token among the first `vocabulary` logits, from 1 for the likeliest."""
    own = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    return (logits[:, :vocabulary] > own).sum(1) + 1


def _with_ranks(scores: LaterScores, ranks: torch.Tensor) -> list[Logprob]:
    return [Logprob(each.value, each.packed_top, rank) for each, rank in zip(scores(), ranks.tolist(), strict=True)]
