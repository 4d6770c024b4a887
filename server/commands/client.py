"""The HTTP client of `octavo chat` and `octavo bench`."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator

import httpx
import msgspec

Piece = tuple[float, bytes]  # when part of a reply's body came, and that part


class ClientError(Exception):
    """A request got no whole reply, or none that can be measured. The text says why."""


class Endpoint:
    """A client of one server. Each request has a connection of its own, which cancelling it closes."""

    unreachable = "Cannot connect to {url} ({reason}). Start a server, or give its --url."

    def __init__(self, url: str, api_key: str | None = None, patience: float | None = 600.0) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            base = httpx.URL(self.url, userinfo=b"")  # or httpx would send that in place of the key
            usable = base.scheme in ("http", "https") and base.host and 0 <= (base.port or 0) <= 65535
        except (httpx.InvalidURL, UnicodeError):
            usable = False
        if not usable:
            raise ClientError(f"{url!r} is not an HTTP address such as http://127.0.0.1:8000.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ClientError("The API key holds a character that is not printable ASCII.")
        self._headers = {"content-type": "application/json", "accept-encoding": "identity", "connection": "close"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}".rstrip()
        self._base = base
        self._patience = patience  # seconds of silence
        self._tls = ssl.create_default_context()  # too expensive to make for each request

    @contextlib.asynccontextmanager
    async def open(self, method: str, path: str, body: bytes = b"") -> AsyncIterator[AsyncIterator[bytes]]:
        """Sends a request, and gives the body of a 200 reply as it comes.

        It takes no proxy, and follows no redirect, which could leak the key.
        """
        # A shared pool would look through all its connections at every request.
        client = httpx.AsyncClient(base_url=self._base, timeout=self._patience, verify=self._tls, trust_env=False)
        server = f"The server at {self.url}"
        response = None
        try:
            async with client, client.stream(method, path, content=body, headers=self._headers) as response:
                if response.status_code != 200:
                    reason = error_message(await response.aread()) or response.reason_phrase
                    raise ClientError(f"{server} answered {response.status_code} to {method} {path}: {reason}")
                yield response.aiter_bytes()
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            reason = _system_reason(error) or str(error) or "timed out"
            raise ClientError(self.unreachable.format(url=self.url, reason=reason)) from None
        except httpx.TimeoutException:
            raise ClientError(f"{server} sent nothing for {self._patience:g} s.") from None
        except (httpx.RequestError, ssl.SSLError) as error:
            if response is None and isinstance(error, httpx.ProtocolError):
                raise ClientError(f"{server} did not answer in HTTP.") from None
            raise ClientError(f"{server} closed the connection before its reply was complete.") from None

    async def request(self, method: str, path: str, body: bytes = b"") -> list[Piece]:
        """Sends a request, and returns the pieces of its reply with their times.

        The client often shares its cores with the server, so nothing is parsed while a reply streams.
        """
        pieces: list[Piece] = []
        now: list[float] = []  # kept until the loop turns, so that the pieces of one read have one time
        async with self.open(method, path, body) as stream:
            async for data in stream:
                if not now:
                    now.append(time.perf_counter())
                    asyncio.get_running_loop().call_soon(now.clear)
                pieces.append((now[0], data))
        return pieces

    async def first_model(self, advice: str = " Name one with --model.") -> str:
        """The name of the first model that the server lists. `advice` ends the error if there is none."""
        listing = b"".join(data for _, data in await self.request("GET", "/v1/models"))
        try:
            return str(msgspec.json.decode(listing)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise ClientError(f"{self.url}/v1/models lists no model.{advice}") from None


def error_message(body: bytes) -> str:
    """The message in an OpenAI error, or else the start of the body."""
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")


def _system_reason(error: BaseException) -> str | None:
    """The operating system's reason for a failed connection. httpx says only that all attempts failed."""
    cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    return getattr(error, "strerror", None) or (_system_reason(cause) if cause else None)
