"""What passes between an endpoint and a replica."""

from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from server.http.request_log import LOG_FIELDS
from server.http.scope import CONTINUED, TENANT

Handle = Any  # Ray Serve's DeploymentHandle

_KEPT = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "raw_path",
    "root_path",
    "query_string",
    TENANT,
    CONTINUED,
    LOG_FIELDS,
)
# All that a route reads. Keys stay out of Ray.
_HEADERS = (b"host", b"accept", b"if-none-match", b"openresponses-version")


@dataclass(frozen=True, repr=False)  # Ray prints the arguments of a call that fails
class Call:
    """A request that has passed the endpoint's checks, with its whole body."""

    scope: dict[str, Any]
    body: bytes

    @classmethod
    def of(cls, scope: Scope, body: bytes = b"") -> "Call":
        headers = [(name, value) for name, value in scope["headers"] if name in _HEADERS]
        return cls({name: scope[name] for name in _KEPT if name in scope} | {"headers": headers}, body)


@dataclass(repr=False)
class Piece:
    """What a replica has added to its reply. The first is empty, and says that it has taken the call."""

    replica: str
    status: int | None = None  # once, with the headers
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    body: bytes = b""
    route: str | None = None  # its pattern, with the status
    logged: dict[str, Any] | None = None  # in the last: the fields of the request's line in the log
