"""Refuses requests that a browser makes for another origin's page, and speaks CORS to the origins that are allowed."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from config.settings import Settings
from server.errors import ApiError
from server.http.error_reply import error_reply

_EXPOSED = (b"access-control-expose-headers", b"x-request-id, request-id, retry-after, www-authenticate")


def _canonical(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _is_own(origin: str, headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):  # the browser's own verdict, which no page can set and no proxy confuses
        return site == "same-origin"
    # Behind a proxy that ends TLS, the page's scheme is not the one that we were called with.
    return _canonical(origin) in (_canonical(f"{scheme}://{headers.get('host', '')}") for scheme in ("http", "https"))


class OriginCheck:
    """Stands outside the key check: a preflight carries no key, and a page has to be able to read a 401."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._allowed = frozenset(map(_canonical, settings.allowed_origins))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        added = [(b"vary", b"Origin")] if self._allowed else []
        if (origin := headers.get("origin")) is not None:
            if "*" in self._allowed or _canonical(origin) in self._allowed:
                added += [(b"access-control-allow-origin", origin.encode("latin-1")), _EXPOSED]
                if scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
                    app = _preflight(headers)
            elif not _is_own(origin, headers):
                message = f"Pages from the origin {origin[:200]!r} may not call this server (allowed-origins)."
                app = error_reply(scope, ApiError(403, message, code="origin_not_allowed"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *added]
            await send(message)

        await app(scope, receive, send_with_headers if added else send)


def _preflight(asked: Headers) -> Response:
    headers = {
        "access-control-allow-methods": "GET, HEAD, POST, DELETE",
        "access-control-allow-headers": asked.get("access-control-request-headers", ""),  # each SDK has its own
        "access-control-max-age": "600",
    }
    if "access-control-request-private-network" in asked:
        headers["access-control-allow-private-network"] = "true"
    return Response(status_code=204, headers=headers)
