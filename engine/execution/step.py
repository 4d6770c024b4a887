"""A step as the runner gets it, and what it gives back. All of it is plain data, and needs no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache.table import Copy
from cache.views import TableView
from engine.execution.token_counts import TokenCounts
from engine.sampling import Logprob, Sampling

SCORED_ROWS = 64  # of a prompt's logits at a time


class ImageRun(NamedTuple):
    key: bytes  # of an image's features
    row: int  # the first of them that these positions get
    positions: range


class ImageView(NamedTuple):
    """What a prompt's images mean for one window. The last three are as in `Span`."""

    runs: tuple[ImageRun, ...] = ()
    together: tuple[range, ...] = ()
    shift: int = 0
    axes: NDArray[np.int32] | None = None


class Work(NamedTuple):
    """One sequence's part of a step."""

    request: int
    sampling: Sampling
    start: int
    tokens: list[int]  # from `start` on
    drafts: list[int]  # that follow them. A draft model replaces these, which then only hold the places.
    tables: list[TableView]
    choices: list[int]  # that draw after the tokens; several where a prompt ends, and none before it does
    generated: int  # tokens of output so far
    counts: TokenCounts | None
    scored_from: int  # the first position whose logits give a logprob of the prompt
    scored: list[int]  # the token after each such position
    head_tokens: int = 0  # unless 0, the MTP head replaces the drafts, choosing among this many leading tokens
    adapter: int = -1
    images: ImageView = ImageView()
    history: list[int] = []  # noqa: RUF012 - all of the sequence's tokens, where it draws by rules that read them


class StepInput(NamedTuple):
    copies: list[Copy]
    works: list[Work]


@dataclass(slots=True)
class Drawn:
    """The tokens that a step chose for one choice: the drafts that it accepted, and one more."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    complete: bool = False  # its grammar lets nothing follow


@dataclass(slots=True)
class Result:
    """What the model made of one work."""

    drawn: dict[int, Drawn] = field(default_factory=dict)  # by choice
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    mask_seconds: float = 0.0
    error: str | None = None
    callers_fault: bool = False
    among_others: bool = False
