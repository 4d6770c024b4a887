"""Takes steps through the stages of a placement that ends on this machine's GPUs, all from the worker's thread.

    worker   | launch A, A | launch B, B | collect A ... | launch A', A' | collect B ... |
    cuda:0   | A ......... | B ......................... | A' .......................... |
    cuda:1                 | A ......................... | B ........................... |

A launch on a GPU returns at once, so no stage needs a thread, and rows go from card to card without the host's waiting.
A stage on the CPU can only be the first, and works while the GPUs end the step before.
"""

from collections.abc import Iterator, Sequence

import torch

from cache.storage import SlabStorage
from engine.execution.stage import ComputedLogits, EarlyStage, LastStage
from engine.execution.step import Overlap, StepInput, Wanted, Work
from engine.execution.unread_tokens import UnreadTokens
from engine.kernels.batch import Span
from engine.models.interface import Activations


class StageChain:
    """The `Executor` of several stages that one thread launches in turn."""

    def __init__(self, early: Sequence[EarlyStage], last: LastStage, overlap: Overlap) -> None:
        self.stages = (*early, last)
        self.backend = early[0].backend
        self.storage = _ChainStorage([stage.storage for stage in self.stages])
        self.vocabulary = last.vocabulary
        self.overlap = overlap
        self._early = tuple(early)
        self._last = last

    @property
    def launches(self) -> dict[str, int]:
        counts = [stage.launches for stage in self.stages]
        return {path: sum(each[path] for each in counts) for path in counts[0]}

    @property
    def progress(self) -> int:
        return sum(stage.progress for stage in self.stages)

    def begin_step(self) -> UnreadTokens:
        """The last stage times the step, from when it is free for it. That includes its wait for the earlier stages."""
        return self._last.begin_step(stay_on_device=False)

    def prepare(self, step: StepInput, unread: UnreadTokens) -> list[Work]:
        for stage in self._early:
            stage.copy_blocks(step.copies)
        with self._last.backend.current():
            return self._last.prepare(step, unread)

    def forward(self, spans: list[Span], wanted: Wanted, unread: UnreadTokens) -> ComputedLogits:
        rows = None
        for stage in self._early:
            with stage.backend.current():
                rows = stage.advance(spans, _moved(rows, stage.backend.torch_device))
        last = self._last
        with last.backend.current():
            return last.forward(spans, wanted, unread, _moved(rows, last.backend.torch_device))

    def note_commit(self) -> None:
        """Has nothing to do, since every stage is launched before a step's blocks are published."""

    def wait(self) -> None:
        for stage in self.stages:
            stage.wait()


def _moved(rows: Activations | None, device: torch.device) -> Activations | None:
    """Starts copying a stage's rows to the next one's device. The stage may overwrite its own with its next launch.

    torch orders a copy between two cards on the streams of both, and reuses pinned memory only once its copy has run.
    """

    def move(part: torch.Tensor) -> torch.Tensor:
        from_host = part.device.type == "cpu" and device.type == "cuda"
        return (part.pin_memory() if from_host else part).to(device, non_blocking=True)

    if rows is None:
        return None
    hidden, *others = rows
    assert hidden is not None
    return Activations(move(hidden), *(None if part is None else move(part) for part in others))


class _ChainStorage:
    """The `BlockStorage` of a chain. A whole block is the stages' parts, one after the other."""

    def __init__(self, parts: Sequence[SlabStorage]) -> None:
        self._parts = parts
        self._blocks = 0  # that every part has

    def grow(self, blocks: int, insist: bool) -> bool:
        """Adds a slab on every device, or answers that one has no room. The others keep theirs for the next try."""
        wanted = self._blocks + blocks
        if not all(part.grow_to(wanted, insist) for part in self._parts):
            return False
        self._blocks = wanted
        return True

    def wait_for_steps(self) -> None:
        for part in self._parts:
            part.wait_for_steps()

    def copy_out(self, block: int, payload: memoryview) -> None:
        for part, share in self._shares(payload):
            part.copy_out(block, share)

    def copy_in(self, block: int, payload: memoryview) -> None:
        for part, share in self._shares(payload):
            part.copy_in(block, share)

    def _shares(self, payload: memoryview) -> Iterator[tuple[SlabStorage, memoryview]]:
        start = 0
        for part in self._parts:
            yield part, payload[start : start + part.block_bytes]
            start += part.block_bytes
