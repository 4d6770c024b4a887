"""Takes a step's rows through the stages of a model.

    runner --spans--> executor --> stage 0 --activations--> stage 1 --> ... --> hidden rows, logits and draws

A stage is a run of whole layers with its own back end, weights and cache storage. All stages share one numbering of
blocks, so each reads the same spans, and finds the blocks that they name in its own storage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cache.storage import SlabStorage, SplitStorage
from cache.table import Copy
from engine.execution.drafting import DraftRunner
from engine.execution.step import Overlap, Work
from engine.execution.unread_tokens import UnreadTokens
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend, Draw, LaterScores, StartedDraws, StepEnd
from engine.models.interface import Activations, EarlyLayers, LanguageModel


@dataclass(frozen=True)
class Stage:
    """What every stage has to itself, besides its weights."""

    backend: Backend
    storage: SlabStorage

    def _take_in(self, received: Activations | None) -> Activations | None:
        """What the stage before it has handed on, on this stage's device."""
        return None if received is None else received.to(self.backend.torch_device)


@dataclass(frozen=True)
class EarlyStage(Stage):
    """A stage before the last, which hands every row on."""

    layers: EarlyLayers

    def run(self, spans: list[Span], received: Activations | None) -> Activations:
        return self.layers.advance(Batch(spans, self.storage), self._take_in(received))


@dataclass(frozen=True)
class LastStage(Stage):
    """The stage that ends the model, and so makes the logits and draws. Where there is only one stage, it is this."""

    model: LanguageModel

    def run(self, batch: Batch, rows: list[int], received: Activations | None) -> torch.Tensor:
        return self.model.forward(batch, rows, self._take_in(received))


class Executor:
    """A model's stages, presented to the runner as one model on one device."""

    def __init__(
        self, early: Sequence[EarlyStage], last: LastStage, vocabulary: int, draft_runner: DraftRunner | None
    ) -> None:
        """Tokens from `vocabulary` up are never drawn. The `draft_runner` works in the last stage."""
        self.stages: tuple[Stage, ...] = (*early, last)
        self.storage = SplitStorage([stage.storage for stage in self.stages])
        self.vocabulary = vocabulary
        self.draft_runner = draft_runner
        self._early = tuple(early)
        self._last = last

    @property
    def launches(self) -> dict[str, int]:
        """The launches of attention in all stages, by path."""
        paths = self._last.backend.launches
        return {path: sum(stage.backend.launches[path] for stage in self.stages) for path in paths}

    @property
    def progress(self) -> int:
        """A count that grows layer by layer within a step. Any thread may read it."""
        return sum(self.launches.values())

    @property
    def asynchronous(self) -> bool:
        """Whether a launch returns before its work has run, so that the host can prepare the next step meanwhile."""
        return self._last.backend.asynchronous

    @property
    def overlap(self) -> Overlap:
        """What it takes to keep the stages busy. Tokens stay on the device only where they are drawn and embedded."""
        return Overlap(steps=2, hands_on_tokens=not self._early) if self.asynchronous else Overlap()

    def begin_step(self) -> UnreadTokens:
        """Begins a step, and returns the place for the tokens that it takes from the device."""
        self._last.backend.begin_step()
        return UnreadTokens(self._last.backend, self.vocabulary, stay_on_device=self.overlap.hands_on_tokens)

    def send_results(self) -> None:
        self._last.backend.send_results()

    def end_step(self) -> StepEnd:
        return self._last.backend.end_step()

    def copy_blocks(self, copies: list[Copy]) -> None:
        for source, target in copies:
            self.storage.copy(source, target)

    def fill_drafts(self, works: list[Work], unread: UnreadTokens) -> list[Work]:
        """The works, with real drafts where the scheduler has only held their places."""
        return self.draft_runner.fill(works, unread) if self.draft_runner else works

    def forward(self, spans: list[Span], rows: list[int], unread: UnreadTokens) -> torch.Tensor:
        """Computes the spans into the cache of every stage, and returns the last hidden state of the given rows."""
        activations = None
        for stage in self._early:
            activations = stage.run(spans, activations)
        return self._last.run(unread.batch(spans, self._last.storage), rows, activations)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._last.model.logits(hidden)

    def start_draws(self, logits: torch.Tensor, draws: list[Draw]) -> StartedDraws:
        return self._last.backend.start_draws(logits, self.vocabulary, draws)

    def score(self, logits: torch.Tensor, tokens: list[int], alternatives: int) -> LaterScores:
        """Each row's logprob of its token, as `Backend.score` gives them."""
        return self._last.backend.score(logits, self.vocabulary, tokens, alternatives)

    def wait(self) -> None:
        """Returns once all that was launched has run. It raises if a fault has left a device unusable."""
        for stage in self.stages:
            stage.backend.wait()
