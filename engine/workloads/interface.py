"""What the worker's loop needs of each kind of work, and what that work reports back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from engine.messages import Embedded, Failure, Output
from engine.scheduling.batch_share import PromotedWork, WorkerTurn

Clock = Callable[[], float]  # seconds since any fixed moment


@dataclass(slots=True)
class StepReport:
    """What the workloads did in one step. Each adds its own part."""

    outputs: list[Output] = field(default_factory=list)
    embedded: list[Embedded] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    tokens: int = 0  # that were computed, for generation or for embeddings
    promoted: PromotedWork | None = None  # batch work that ran in an interactive turn


class Workload(ABC):
    """One kind of work that the worker does, a step at a time.

    The defaults suit a workload with no requests of its own, such as the vision tower, which works for generation's.
    """

    @property
    def has_interactive_work(self) -> bool:
        """Whether it has a request that a client is waiting for."""
        return False

    @property
    def has_batch_work(self) -> bool:
        return False

    @property
    def progress(self) -> int:
        """A count that grows layer by layer within a step. Any thread may read it."""
        return 0

    @abstractmethod
    def run(self, turn: WorkerTurn, report: StepReport) -> None:
        """Does one step of the interactive or the batch work, as `turn` says, and adds the outcome to `report`."""


def log_failed_step(requests: int) -> None:
    """Logs the exception that is being handled, which a step of so many requests raised."""
    message = "A step failed, and its request with it."
    if requests > 1:
        message = f"A step failed. Its {requests} requests are sent again, and only one that fails alone is given up."
    structlog.get_logger().exception("step_failed", message=message, requests=requests)
