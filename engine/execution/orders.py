"""What the worker tells the stages after the first, and what they answer. All of it is plain data.

    worker --Advance--> stage 1            worker --Finish--> last stage --Finished--> worker
    stage 0 --Rows--> stage 1 --Rows--> last stage

A stage obeys its orders one by one, in the order in which they were sent. It answers queries at any time, also in the
middle of a step. Messages are pickled, since only the parts of one server exchange them.
"""

import pickle
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from cache.table import Copy
from engine.execution.step import StepInput, Wanted
from engine.kernels.batch import Span
from engine.kernels.interface import Draw
from engine.models.interface import Activations
from engine.sampling import Logprob


def encode(message: object) -> bytes:
    return pickle.dumps(message, protocol=5)


def decode(data: bytes) -> Any:
    return pickle.loads(data)


class StageLink(Protocol):
    """The worker's way to one `StageServer`. No call waits for the stage, and a future raises if the stage is gone.

    `rows` is an encoded `Rows`, or whatever `relay` returned for the stage before this one.
    """

    @property
    def where(self) -> str:
        """Where the stage runs, for the log: "in the worker", or "on 10.0.0.2"."""

    def send(self, order: bytes, rows: object = None) -> Future[bytes]:
        """Has the stage obey an order, and returns its answer."""

    def relay(self, order: bytes, rows: object) -> object:
        """Has the stage obey an order whose answer is for the next stage, and returns what stands for that."""

    def ask(self, query: bytes) -> Future[bytes]:
        """Has the stage answer a query, ahead of its orders. Any thread may call it."""


@dataclass(frozen=True)
class Failed:
    """Takes the place of any answer. In place of `Rows`, the later stages pass it on."""

    stage: int
    error: str
    traceback: str
    is_fatal: bool  # the stage is unusable


@dataclass(frozen=True)
class StageReport:
    """What one stage did for a step."""

    seconds: float
    received_bytes: int  # of its order and its rows
    launches: dict[str, int]  # of attention, since its start


@dataclass(frozen=True)
class Rows:
    """The `Activations` that cross a cut."""

    arrays: tuple[NDArray[np.float32] | None, ...]
    reports: tuple[StageReport, ...]  # of the stages so far

    @staticmethod
    def arrays_of(activations: Activations) -> tuple[NDArray[np.float32] | None, ...]:
        """The activations on the host. It waits for the device that computes them."""
        return tuple(None if part is None else part.cpu().numpy() for part in activations)

    def activations(self, device: torch.device) -> Activations:
        hidden, *others = (None if array is None else torch.tensor(array, device=device) for array in self.arrays)
        assert hidden is not None
        return Activations(hidden, *others)


# Orders


@dataclass(frozen=True)
class Load:
    """The first order: to build the stage and read its weights. It is answered with None."""

    stage: int
    start: Any  # what the server's `build` takes


@dataclass(frozen=True)
class Grow:
    """To have this many blocks, as `SlabStorage.grow_to`. It is answered with whether the stage has them."""

    blocks: int
    insist: bool


@dataclass(frozen=True)
class Wait:
    """Is answered with None, once all that came before it has run."""


@dataclass(frozen=True)
class Advance:
    """A step, for a stage between the first and the last. It comes with `Rows`, and is answered with `Rows`."""

    copies: list[Copy]
    spans: list[Span]


@dataclass(frozen=True)
class Draft:
    """To copy a step's blocks and fill in these works' drafts. The last stage answers with each work's drafts."""

    step: StepInput


@dataclass(frozen=True, kw_only=True)
class Finish:
    """A step, for the last stage. It comes with `Rows`, and is answered with `Finished`."""

    step: int  # its number
    oldest_step: int  # in flight. The logits that earlier ones have kept are given up.
    copies: list[Copy]
    spans: list[Span]
    undrafted: list[int]  # the places of the spans that no `Draft` has had, which a draft model has yet to compute
    wanted: Wanted
    draws: list[Draw]
    keep_logits: bool  # for a `DrawMore`


@dataclass(frozen=True)
class Finished:
    """All that a step brings back."""

    drawn: list[tuple[int, Logprob | None]]
    scores: list[tuple[int, list[Logprob]]]
    reports: tuple[StageReport, ...]  # of every stage


@dataclass(frozen=True)
class DrawMore:
    """Further draws from the logits that a step's `Finish` has kept. It is answered as `Backend.draw` is."""

    step: int
    draws: list[Draw]


Order = Load | Grow | Wait | Advance | Draft | Finish | DrawMore


# Queries


@dataclass(frozen=True)
class Progress:
    """Is answered with a count that grows while the stage obeys an order, or with None if it has none."""


@dataclass(frozen=True)
class CopyOut:
    """Is answered with the bytes of the stage's part of a block."""

    block: int


@dataclass(frozen=True)
class CopyIn:
    """Is answered with None, once the payload is the stage's part of the block."""

    block: int
    payload: bytes


Query = Progress | CopyOut | CopyIn
