"""What passes between an endpoint and a replica. Ray prints the arguments of a call that fails, so none has a repr."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from pydantic import BaseModel

from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.journal import Page, ReplyIdentity
from server.inference.models import Handler

Handle = Any  # Ray Serve's DeploymentHandle


@dataclass(repr=False)
class Piece:
    """What a replica has added to its reply. The first is empty, and says that it has taken the request."""

    replica: str
    streams: bool = False
    events: list[Struct] = field(default_factory=list)  # of a reply that streams
    json: bytearray = field(default_factory=bytearray)  # of one that does not
    page: Page | None = None  # with the earlier ones, it holds all that the reply so far was written from
    refusal: ApiError | None = None  # in the last, where the request has ended with no reply or only part of one
    log: dict[str, Any] | None = None  # in the last: the fields of the request's line in the log
    gives_up: bool = False  # the replica can serve no more, and leaves the request to another

    @property
    def is_last(self) -> bool:
        return self.log is not None


@dataclass(repr=False)
class Progress:
    """How far a request has come, as its endpoint knows it. This is all that another replica needs to carry it on."""

    identity: ReplyIdentity = field(default_factory=ReplyIdentity)
    pages: list[Page] = field(default_factory=list)  # of its journal
    events: int = 0  # that have been passed on to the client
    json_bytes: int = 0  # likewise
    lost_replicas: int = 0

    def add(self, piece: Piece) -> None:
        if piece.page:
            if piece.page.origin:
                self.pages.clear()
            self.pages.append(piece.page)
        self.events += len(piece.events)
        self.json_bytes += len(piece.json)


@dataclass(frozen=True, repr=False)
class RelayedRequest:
    """A request that has passed the endpoint's checks. Its caller's key stays out of Ray."""

    request_id: str
    tenant: str
    path: str  # for the log
    pickled: bytes  # its handler and its parsed body
    progress: Progress = field(default_factory=Progress)

    @staticmethod
    def of(handler: Handler[Any], body: BaseModel, caller: ApiCaller) -> "RelayedRequest":
        """Packs a request. A large body takes a while, so this belongs in a thread."""
        return RelayedRequest(caller.request_id, caller.tenant, caller.path, pickle.dumps((handler, body)))

    def unpacked(self) -> tuple[Handler[Any], BaseModel]:
        handler, body = pickle.loads(self.pickled)
        return handler, body
