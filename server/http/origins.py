"""Refuses requests that a browser makes for another origin's page, unless that origin is allowed."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from config.settings import Settings
from server.errors import ApiError
from server.http.reply import error_reply

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class OriginCheck:
    """Answers 403 to a foreign origin, on a WebSocket too, and leaves CORS for the allowed ones to Starlette.

    CORS alone only keeps a page from reading the reply, after the server has done the work. This stands outside the key
    check, since a preflight carries no key, and a page has to be able to read a 401.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._allowed = settings.allowed_origins
        self._app = _with_cors(app, self._allowed) if self._allowed else app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or self._is_allowed(origin) or _is_own(origin, headers):
            await self._app(scope, receive, send)
            return
        message = f"Pages from the origin {origin[:200]!r} may not call this server (allowed-origins)."
        await error_reply(scope, ApiError(403, message, code="origin_not_allowed"))(scope, receive, send)

    def _is_allowed(self, origin: str) -> bool:
        return "*" in self._allowed or _canonical(origin) in self._allowed


def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "HEAD", "POST", "DELETE"),
        allow_headers=("*",),  # each SDK has its own
        allow_private_network=True,
        expose_headers=("x-request-id", "request-id", "retry-after", "www-authenticate"),
    )


def _is_own(origin: str, headers: Headers) -> bool:
    """Whether the page that makes a request came from this server."""
    if site := headers.get("sec-fetch-site"):  # the browser's own verdict, which no page can set and no proxy confuses
        return site == "same-origin"
    # Behind a proxy that ends TLS, the page's scheme is not the one that we were called with.
    host = headers.get("host", "")
    return _canonical(origin) in (_canonical(f"http://{host}"), _canonical(f"https://{host}"))


def _canonical(origin: str) -> str:
    """An origin in small letters, without a final slash or its scheme's default port."""
    origin = origin.lower().rstrip("/")
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))
