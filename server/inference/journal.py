"""What is kept of a generation outside its process, so that another replica can carry it on.

Given a reply's identity and the worker's outputs in their order, the front end always writes the same reply. So a
successor replays those outputs, and has its own worker go on from their tokens. It never draws any of them again,
which on another processor could give other tokens.
"""

import hashlib
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from config.file_stamps import FileStamps
from engine.messages import Output
from server.errors import ApiError
from server.inference.choice import PreparedPrompt


@dataclass(frozen=True)
class ReplyIdentity:
    """What all the ids in one reply are made from, and the time that it states."""

    hex: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))


class Draw(NamedTuple):
    """Names one submission to the worker, alike in every process."""

    position: int  # of the prompt in the first attempt, and afterwards the index of the choice that is drawn again
    attempt: int = 0


class Entry(NamedTuple):
    draw: Draw
    output: Output


@dataclass(frozen=True, repr=False)
class Origin:
    """What a generation's tokens came from. They can be continued only from the same."""

    node: str
    files: FileStamps  # which mean nothing on another node, whose files may be copies
    prompts: bytes  # a digest of their tokens and images
    seeds: tuple[int, ...]  # one for each prompt


@dataclass(frozen=True, repr=False)
class Page:
    """The entries that a journal has gained. One with an origin is the first, and voids any that came before it."""

    origin: Origin | None
    entries: bytes  # encoded, since an endpoint only keeps them


_ENTRIES = msgspec.msgpack.Decoder(list[Entry])


def cannot_carry_on(cause: str) -> ApiError:
    message = f"The replica that had this request was lost, and another cannot carry it on, as {cause}. Send it again."
    return ApiError(503, message, code="replica_lost")


class Journal:
    """One replica's view of a request's journal: the entries that it has to replay, and those that it adds."""

    def __init__(
        self,
        identity: ReplyIdentity,
        earlier: Sequence[Page],
        *,
        was_accepted: bool,
        was_seen: bool,
        node: str,
        files: Callable[[], FileStamps],
    ) -> None:
        """`was_accepted` says that another replica has had the request, and `was_seen` that its client has part of
        the reply. `files` gives those of the model that is loaded.
        """
        self.identity = identity
        self.was_accepted = was_accepted
        self._was_seen = was_seen
        self._node = node
        self._files = files
        self._earlier = deque(earlier)
        self._to_replay = deque[Entry]()  # of the page that has been decoded last
        self._new_origin: Origin | None = None
        self._new_entries: list[Entry] = []

    def open(self, prompts: Sequence[PreparedPrompt]) -> None:
        """Gives the prompts the seeds that they had before, or else notes theirs.

        If the prompts or the model differ from what the earlier tokens came from, the reply starts afresh. That is
        refused once the client has part of it.
        """
        read = [(prompt.tokens, [image.digest for image in prompt.images]) for prompt in prompts]
        digest = hashlib.sha256(msgspec.msgpack.encode(read)).digest()
        own = Origin(self._node, self._files(), digest, tuple(prompt.sampling.seed for prompt in prompts))
        if self._earlier and (origin := self._earlier[0].origin):
            difference = _difference(origin, own)
            if not difference:
                for prompt, seed in zip(prompts, origin.seeds, strict=True):
                    prompt.sampling = replace(prompt.sampling, seed=seed)
                return
            if self._was_seen:
                raise cannot_carry_on(difference)
        self._earlier.clear()
        self._new_origin = own

    def next_to_replay(self) -> Entry | None:
        """The oldest of the earlier replicas' entries that is left. It stays until `pass_entry`."""
        while self._earlier and not self._to_replay:
            self._to_replay.extend(_ENTRIES.decode(self._earlier.popleft().entries))
        return self._to_replay[0] if self._to_replay else None

    def pass_entry(self) -> None:
        self._to_replay.popleft()

    def record(self, draw: Draw, output: Output) -> None:
        """Adds an output of this replica's own worker."""
        self._new_entries.append(Entry(draw, output))

    @property
    def has_news(self) -> bool:
        return bool(self._new_entries)

    def take_page(self) -> Page | None:
        """What has been recorded since the last call, if anything has."""
        if not self._new_entries:
            return None
        page = Page(self._new_origin, msgspec.msgpack.encode(self._new_entries))
        self._new_origin = None
        self._new_entries = []
        return page


def _difference(earlier: Origin, own: Origin) -> str:
    """Says why tokens of the earlier origin cannot be continued here, or nothing if they can."""
    if earlier.node == own.node and earlier.files != own.files:
        return "the model's files have changed"
    if earlier.prompts != own.prompts:
        return "its prompt now reads differently (an image's address, or a date in the chat template, can cause that)"
    return ""
