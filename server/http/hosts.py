"""Keeps web pages away from a server without keys, by the name that a request calls it.

A page can point its own name at 127.0.0.1 (DNS rebinding), and the browser then takes this server for the page's own
origin. The Host header still has the page's name, so only names that no stranger can own are answered.
"""

import functools
import ipaddress
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from config.settings import Settings
from server.background import in_thread
from server.errors import ApiError
from server.http.reply import error_reply

_PRIVATE_ENDINGS = (".localhost", ".local", ".internal", ".svc")


class HostCheck:
    """Answers 403 to a request that calls the server by a name that a stranger could own."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._allowed = (*settings.allowed_hosts, settings.host.lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        name = _name_in(Headers(scope=scope).get("host", ""))
        if not await self._answers_to(name):
            message = (
                f"This server has no API key, so it does not answer to the name {name[:200]!r}, which a stranger "
                "could own. If the name is yours, add it to --allowed-hosts (OCTAVO_ALLOWED_HOSTS), or set --api-key."
            )
            app = error_reply(scope, ApiError(403, message, code="host_not_allowed"))
        await app(scope, receive, send)

    async def _answers_to(self, name: str) -> bool:
        if "." not in name or name.endswith(_PRIVATE_ENDINGS) or _is_address(name):
            return True
        if any(fnmatchcase(name, pattern) for pattern in self._allowed):
            return True
        return name in await in_thread(_machine_names)


def _name_in(header: str) -> str:
    """A Host header without its port or its final dot, in small letters."""
    try:
        return (urlsplit(f"//{header}").hostname or header).removesuffix(".")
    except ValueError:
        return header


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


@functools.cache
def _machine_names() -> tuple[str, str]:
    """This machine's short and full names. They are looked up when first needed, since a resolver may take seconds."""
    return socket.gethostname().lower(), socket.getfqdn().lower()
