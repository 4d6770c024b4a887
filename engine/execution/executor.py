"""What the runner needs of a model, whether that is one stage (`LastStage`) or several (`Pipeline`)."""

from collections.abc import Sequence
from typing import Protocol

from cache.disk.tiered import BlockCopier
from cache.pool import BlockMemory
from engine.execution.step import Overlap, StepInput, Wanted, Work
from engine.execution.unread_tokens import UnreadTokens
from engine.kernels.batch import Span
from engine.kernels.interface import Backend, Draw, StartedDraws, StepEnd
from engine.sampling import Logprob


class BlockStorage(BlockMemory, BlockCopier, Protocol):
    """The bytes of the pool's blocks, in all stages."""


class StepLogits(Protocol):
    """A step's logits, which stay in the last stage."""

    @property
    def vocabulary(self) -> int:
        """Tokens from here up are never drawn."""

    @property
    def draws_ahead(self) -> bool:
        """Whether a draw that may go unused is cheaper than waiting for the one before it."""

    def start_draws(self, draws: list[Draw], more_may_follow: bool) -> StartedDraws:
        """Starts at least one draw. Unless more may follow, the logits are given up."""

    def end_step(self) -> StepEnd:
        """Ends the step's launch, which any first draws belong to."""

    def scores(self) -> Sequence[tuple[int, list[Logprob]]]:
        """The prompts' logprobs in pieces, each with the place of its work. The step must have ended."""


class Executor(Protocol):
    """Runs steps, in the order of their launches."""

    @property
    def backend(self) -> Backend:
        """That of the first stage, which is in the worker and also runs any vision tower and encoders."""

    @property
    def storage(self) -> BlockStorage: ...

    @property
    def vocabulary(self) -> int:
        """Tokens from here up are never drawn."""

    @property
    def overlap(self) -> Overlap:
        """What it takes to keep the stages busy."""

    @property
    def launches(self) -> dict[str, int]:
        """The launches of attention in all stages, by path."""

    @property
    def progress(self) -> int:
        """A count that grows throughout a step. Any thread may read it."""

    def begin_step(self) -> UnreadTokens:
        """Begins a step, and returns the place for the tokens that it takes from the device."""

    def prepare(self, step: StepInput, unread: UnreadTokens) -> list[Work]:
        """Copies the step's blocks, and returns its works with real drafts where they only held the places."""

    def forward(self, spans: list[Span], wanted: Wanted, unread: UnreadTokens) -> StepLogits:
        """Launches the spans' pass through the model and into the cache, and the logits of the wanted rows."""

    def note_commit(self) -> None:
        """Takes note that the oldest step in flight is committed. If it failed, its blocks are no longer published."""

    def wait(self) -> None:
        """Returns once all that was launched has run. It raises if a fault has left a stage unusable."""
