"""What passes between an endpoint and a replica. Ray prints the arguments of a call that fails, so none has a repr."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from pydantic import BaseModel

from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.models import Handler

Handle = Any  # Ray Serve's DeploymentHandle


@dataclass(frozen=True, repr=False)
class RelayedRequest:
    """A request that has passed the endpoint's checks. Its caller's key stays out of Ray."""

    request_id: str
    tenant: str
    path: str  # for the log
    pickled: bytes  # its handler and its parsed body

    @staticmethod
    def of(handler: Handler[Any], body: BaseModel, caller: ApiCaller) -> "RelayedRequest":
        """Packs a request. A large body takes a while, so this belongs in a thread."""
        return RelayedRequest(caller.request_id, caller.tenant, caller.path, pickle.dumps((handler, body)))

    def unpacked(self) -> tuple[Handler[Any], BaseModel]:
        handler, body = pickle.loads(self.pickled)
        return handler, body


@dataclass(repr=False)
class Piece:
    """What a replica has added to its reply. The first is empty, and says that it has taken the request."""

    replica: str
    streams: bool = False
    events: list[Struct] = field(default_factory=list)  # of a reply that streams
    json: bytearray = field(default_factory=bytearray)  # of one that does not
    refusal: ApiError | None = None  # in the last, where the request has ended with no reply or only part of one
    log: dict[str, Any] | None = None  # in the last: the fields of the request's line in the log

    @property
    def is_last(self) -> bool:
        return self.log is not None
