"""A small HTTP client. It often shares its cores with the server, so while a reply streams it only notes the time."""

import asyncio
import ssl
import time
from urllib.parse import urlsplit

import httptools
import msgspec

Piece = tuple[float, bytes]  # part of a reply's body, and when it came


class BenchError(Exception):
    """Why there is no measurement."""


class _Exchange(asyncio.Protocol):
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.parser = httptools.HttpResponseParser(self)
        self.ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()  # with any fault
        self.heard = time.perf_counter()
        self._has_head = self._framed = False

    def data_received(self, data: bytes) -> None:
        self.heard = time.perf_counter()
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end("did not answer in HTTP")

    def connection_lost(self, exc: Exception | None) -> None:
        whole = self._has_head and not self._framed and exc is None  # an unframed body ends with its connection
        self._end(None if whole else "closed the connection before its reply was complete")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._has_head = True

    def on_body(self, body: bytes) -> None:
        self.pieces.append((self.heard, body))

    def on_message_complete(self) -> None:
        self._end(None)

    def _end(self, fault: str | None) -> None:
        if not self.ended.done():
            self.ended.set_result(fault)


class Endpoint:
    """A server's address. Each request has a connection of its own, which cancelling it closes."""

    def __init__(self, url: str, api_key: str | None = None, patience: float = 600.0) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            self._port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        except (ValueError, KeyError):
            parts = None
        if not (parts and parts.hostname and parts.scheme in ("http", "https")):
            raise BenchError(f"{url!r} is not an HTTP address such as http://127.0.0.1:8000.")
        if api_key and not api_key.isprintable():
            raise BenchError("The API key holds a control character.")
        self._host, self._path, self._patience = parts.hostname, parts.path, patience
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._headers = f"host: {parts.netloc}\r\nconnection: close\r\ncontent-type: application/json\r\n"
        self._headers += f"authorization: Bearer {api_key}\r\n" if api_key else ""

    async def request(self, method: str, path: str, body: bytes = b"") -> list[Piece]:
        head = f"{method} {self._path}{path} HTTP/1.1\r\n{self._headers}content-length: {len(body)}\r\n\r\n"
        connect = asyncio.get_running_loop().create_connection
        try:
            async with asyncio.timeout(self._patience):
                transport, exchange = await connect(_Exchange, self._host, self._port, ssl=self._tls)
        except (OSError, UnicodeError) as error:
            reason = str(error) or "timed out"
            raise BenchError(f"Cannot connect to {self.url} ({reason}). Start a server, or give its --url.") from None
        try:
            transport.write(head.encode() + body)
            while not exchange.ended.done():
                if (left := exchange.heard + self._patience - time.perf_counter()) <= 0:
                    raise BenchError(f"The server at {self.url} sent nothing for {self._patience:g} s.")
                await asyncio.wait([exchange.ended], timeout=left)
        finally:
            transport.abort()
        if fault := exchange.ended.result():
            raise BenchError(f"The server at {self.url} {fault}.")
        if (status := exchange.parser.get_status_code()) != 200:
            reason = error_message(b"".join(data for _, data in exchange.pieces))
            raise BenchError(f"The server at {self.url} answered {status} to {method} {path}: {reason}")
        return exchange.pieces

    async def first_model(self) -> str:
        listing = b"".join(data for _, data in await self.request("GET", "/v1/models"))
        try:
            return str(msgspec.json.decode(listing)["data"][0]["id"])
        except (msgspec.DecodeError, LookupError, TypeError):
            raise BenchError(f"{self.url}/v1/models lists no model. Name one with --model.") from None


def error_message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return body[:200].decode(errors="replace")
