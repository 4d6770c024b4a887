"""Reads a batch's input file, a line at a time, and says what is wrong with a line by its number."""

import hashlib
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash
from msgspec import Meta, Raw, Struct

from server.store.batch import LineError
from server.store.batches import Line

MOST_REQUESTS = 50_000
_MOST_ERRORS = 100
_ENVELOPE_CHARACTERS = 4096  # of a line, around its body
_CHUNK_BYTES = 2 << 20
_NONE = Raw(b"")


class _Request(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=1024)]
    method: str
    url: str
    body: Raw


class _Body(Struct):
    """What decides the prompt, in the order in which it does, and then what a batch cannot take."""

    model: Raw = _NONE
    cache_salt: Raw = _NONE
    tools: Raw = _NONE
    instructions: Raw = _NONE
    previous_response_id: Raw = _NONE
    messages: Raw = _NONE
    prompt: Raw = _NONE
    input: Raw = _NONE
    stream: Raw = _NONE
    background: Raw = _NONE


class BatchInput:
    def __init__(self, path: Path, endpoint: str, most_body_bytes: int) -> None:
        self._path, self._endpoint, self._most_body_bytes = path, endpoint, most_body_bytes

    def check(self) -> tuple[int, list[LineError]]:
        """The number of requests, and the first errors."""
        errors: list[LineError] = []
        first_lines: dict[bytes, int] = {}  # by the digest of each custom_id
        for count, line in enumerate(self.lines(), 1):
            number = line.line if isinstance(line, LineError) else line.number
            if count > MOST_REQUESTS:
                message = f"A batch takes at most {MOST_REQUESTS:,} requests, and line {number} is one more."
                return 0, [*errors, LineError("too_many_requests", message, number)]
            if isinstance(line, LineError):
                errors.append(line)
            elif (first := first_lines.setdefault(_digest(line.custom_id), line.number)) != number:
                message = f"Line {number} has the same custom_id as line {first}."
                errors.append(LineError("duplicate_custom_id", message, number, "custom_id"))
            if len(errors) == _MOST_ERRORS:
                break
        if not (first_lines or errors):
            errors.append(LineError("empty_file", "The input file holds no request."))
        return len(first_lines), errors

    def chunks(self) -> Iterator[list[Line | LineError]]:
        chunk: list[Line | LineError] = []
        size = 0
        for line in self.lines():
            chunk.append(line)
            if (size := size + 256 + (len(line.body) if isinstance(line, Line) else 0)) > _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def lines(self) -> Iterator[Line | LineError]:
        """Empty lines count in the numbers, as they do in an editor."""
        longest, number = self._most_body_bytes + _ENVELOPE_CHARACTERS, 0
        try:
            with self._path.open("rb") as file:
                text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
                for number in itertools.count(1):
                    if not (line := text.readline(longest)):
                        return
                    if len(line) == longest and line[-1] != "\n":
                        yield self._too_long(number)
                        while line and line[-1] != "\n":
                            line = text.readline(_CHUNK_BYTES)
                    elif line := line.lstrip("\ufeff").strip():  # files that were joined have a mark each
                        yield self._parse(line, number)
        except UnicodeError as error:
            yield LineError("invalid_json_line", f"The file is not text from about line {number} on: {error}.", number)
        except FileNotFoundError:
            yield LineError("file_not_found", "The input file is missing from the server's disk.")

    def _parse(self, text: str, number: int) -> Line | LineError:
        def error(code: str, problem: str, param: str | None = None) -> LineError:
            return LineError(code, f"Line {number} {problem}.", number, param)

        try:
            request = msgspec.json.decode(text.encode(), type=_Request)
            if bytes(memoryview(request.body)[:1]) != b"{":
                return error("invalid_request", "has a body that is not an object", "body")
            body = msgspec.json.decode(request.body, type=_Body)
        except UnicodeError:
            return error("invalid_json_line", "is not UTF-8 text")
        except msgspec.ValidationError as problem:
            return error("invalid_request", f"is not a request with a custom_id, a method, a url and a body: {problem}")
        except (msgspec.DecodeError, RecursionError) as problem:
            return error("invalid_json_line", f"is not JSON: {problem}")
        if request.method.upper() != "POST":
            return error(
                "invalid_method", f"has the method {request.method[:20]!r}, where only POST is taken", "method"
            )
        if request.url != self._endpoint:
            problem_text = f"has the url {request.url[:100]!r}, but the batch's endpoint is {self._endpoint}"
            return error("mismatched_endpoint", problem_text, "url")
        *prompt, stream, background = map(bytes, msgspec.structs.astuple(body))
        for name, value in ("stream", stream), ("background", background):
            if value not in (b"", b"null", b"false"):
                return error("invalid_request", f"sets {name!r}, which a batch cannot take", f"body.{name}")
        if len(request.body) > self._most_body_bytes:
            return self._too_long(number)
        return Line(number, request.custom_id, _rank(b"\0".join(prompt)), bytes(request.body))

    def _too_long(self, number: int) -> LineError:
        message = f"Line {number} is larger than {self._most_body_bytes} bytes (max-body-bytes)."
        return LineError("request_too_large", message, number)


def _digest(custom_id: str) -> bytes:
    return hashlib.sha256(custom_id.encode()).digest()


def _rank(prompt: bytes) -> bytes:
    """A short hash of each of its ever longer pieces. Sorted by this, prompts that begin alike are neighbours."""
    rank, start = b"", 0
    while start < len(prompt):
        end = start + max(64, start // 8)
        rank, start = rank + xxhash.xxh32_digest(prompt[start:end])[:3], end
    return rank
