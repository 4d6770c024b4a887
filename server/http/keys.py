"""Closes every route that is not public to callers without an API key, and names the tenant of the others."""

import hashlib
import hmac
import ipaddress
import re

import structlog
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from config.settings import Settings
from server.errors import ApiError
from server.http.reply import error_reply
from server.http.request_log import caller_of

log = structlog.get_logger()

_PUBLIC = re.compile(r"/|/health|/health/live|/static(/[\w-][\w.-]*)+")  # no segment can be ".."


def is_public(path: str, settings: Settings) -> bool:
    """Whether a GET of this path needs no key."""
    return bool(_PUBLIC.fullmatch(path)) or (settings.public_metrics and path == "/metrics")


def is_operator(tenant: str, settings: Settings) -> bool:
    """Whether the caller has the first key. On a server without keys, every caller is the operator."""
    return not settings.keys or tenant == settings.keys[0].label


def warn_if_open(settings: Settings, address: str) -> None:
    """Warns if a server without keys listens beyond loopback. `address` is what its socket is really bound to."""
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        message = (
            f"Listening on {address} without an API key, so anyone who can reach the port can use the server. "
            "Set --api-key or --api-key-file, or listen on --host 127.0.0.1."
        )
        log.warning("no_api_key", message=message, host=address)


class KeyCheck:
    """Identifies each caller by its API key, and refuses those without one.

    It runs before routing and reads no body, so a new route is closed without knowing it. A public route takes any
    caller, but still learns the tenant of one who has a key.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        # Digests are all one length, so comparing them does not even show a key's length.
        self._tenants = {hashlib.sha256(key.secret.encode()).digest(): key.label for key in settings.keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            tenant = self._identify(Headers(scope=scope))
            caller_of(scope).identify(tenant)
            # A prefix, since the router also takes the path with a newline after it.
            if scope["path"].startswith("/v1/cache/reset") and not is_operator(tenant, self._settings):
                message = "Only the server's first API key may reset the cache, which holds every key's prefixes."
                raise ApiError(403, message, code="first_key_only")
        except ApiError as error:
            method = scope.get("method", "GET")  # a WebSocket's handshake has none
            if not (method in ("GET", "HEAD") and is_public(scope["path"], self._settings)):
                app = error_reply(scope, error)
        await app(scope, receive, send)

    def _identify(self, headers: Headers) -> str:
        """The tenant whose key is in either header. Some clients fill both, one of them with a placeholder."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        keys = [each.encode("latin-1").strip() for each in given]
        digests = [hashlib.sha256(key).digest() for key in keys if key]
        if not digests:
            message = "This server needs an API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise ApiError(401, message, code="missing_api_key")
        found = [name for each in digests for key, name in self._tenants.items() if hmac.compare_digest(each, key)]
        if not found:
            raise ApiError(401, "The API key is not one of this server's.", code="invalid_api_key")
        return found[0]
