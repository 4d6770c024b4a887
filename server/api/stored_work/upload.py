"""Reads a multipart upload as it arrives: the file goes to disk, and only the small fields stay in memory."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from server.errors import ApiError
from server.store.files import Draft

MOST_FILE_BYTES = 200 << 20
_MOST_OTHER_BYTES = 64 << 10  # of the headers and the other fields together
_WRITE_BYTES = 1 << 20


@dataclass
class Form:
    """What has been read of a multipart form so far."""

    fields: dict[str, str] = field(default_factory=dict)
    filename: str | None = None  # once the file has begun
    content: bytearray = field(default_factory=bytearray)  # of the file, and not yet written
    complete: bool = False
    _header: bytearray = field(default_factory=bytearray)
    _disposition: dict[bytes, bytes] = field(default_factory=dict)
    _value: bytearray = field(default_factory=bytearray)

    def parser(self, boundary: bytes) -> MultipartParser:
        """A parser that fills this form in as it is given the body."""
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": lambda data, start, end: self._target.extend(data[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end_form,
            },
        )

    @property
    def _target(self) -> bytearray:
        """Where the data of the current part goes."""
        return self.content if self._disposition.get(b"name") == b"file" else self._value

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, self._disposition = parse_options_header(bytes(self._value))
        self._header = bytearray()
        self._value = bytearray()

    def _begin_part(self) -> None:
        if self._target is self.content:
            if self.filename is not None:
                raise ApiError(400, "An upload takes one 'file'.", "file")
            self.filename = self._disposition.get(b"filename", b"upload").decode(errors="replace")

    def _end_part(self) -> None:
        if self._target is self._value:
            name = self._disposition.get(b"name", b"").decode(errors="replace")
            self.fields[name] = self._value.decode(errors="replace")
        self._disposition = {}
        self._value = bytearray()

    def _end_form(self) -> None:
        self.complete = True


def declared_bytes(request: Request) -> int:
    """The least that the file can hold, by the request's length. One that is too large is refused here."""
    least = max(0, int(request.headers.get("content-length", 0)) - _MOST_OTHER_BYTES)
    _check_size(least)
    return least


async def receive_upload(
    request: Request, draft: Draft, check_room: Callable[[int], Awaitable[None]], seconds: float
) -> Form:
    """Writes the file to the draft. `check_room` is asked before each write, with its size."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(400, "An upload is multipart/form-data, as in: curl -F purpose=batch -F file=@requests.jsonl")
    form = Form()
    received_bytes = 0
    try:
        parser = form.parser(options[b"boundary"])
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                parser.write(chunk)
                received_bytes += len(chunk)
                file_bytes = draft.bytes + len(form.content)
                _check_size(file_bytes)
                if received_bytes - file_bytes > _MOST_OTHER_BYTES:
                    raise ApiError(400, f"Beside its 'file', an upload may hold at most {_MOST_OTHER_BYTES} bytes.")
                if len(form.content) >= _WRITE_BYTES or form.complete:
                    await check_room(len(form.content))
                    await draft.write(form.content)
                    form.content.clear()
    except FormParserError as error:
        raise ApiError(400, f"The upload is not valid multipart/form-data: {str(error)[:200]}.") from None
    except ClientDisconnect:
        raise ApiError(400, "The client left before it had sent the whole file.") from None
    except TimeoutError:
        message = f"The file did not arrive within {seconds:g} seconds (slow-client-timeout)."
        raise ApiError(408, message, code="request_timeout") from None
    if not form.complete:
        raise ApiError(400, "The upload ends before its closing boundary, so the file may be incomplete.")
    if form.filename is None:
        raise ApiError(400, "'file' is required.", "file", "missing_required_parameter")
    return form


def _check_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise ApiError(413, f"A file may hold at most {MOST_FILE_BYTES} bytes (200 MiB).", "file", "file_too_large")
