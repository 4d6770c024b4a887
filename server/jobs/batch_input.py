"""Reads a batch's input file, a line at a time, and says what is wrong with a line by its number."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
import xxhash
from msgspec import Meta, Raw, Struct

from server.store.batch import LineError

MOST_REQUESTS = 50_000
_MOST_ERRORS = 100
_ENVELOPE_BYTES = 16 << 10  # of a line, around its body
_GROUP_BYTES = 512 << 10
_LINE_BYTES = 256  # that any line adds to a group, since many short ones take long too
_MODEL_BYTES = 256
_NOT_UTF8 = "is not UTF-8 text. Save the file as UTF-8"
_NONE = Raw(b"")
_MISSING = LineError("file_not_found", "The input file is missing from the server's disk.")


class Line(NamedTuple):
    """A request of the input file, without its body."""

    number: int
    custom_id: str
    model: str  # the JSON of the body's `model`, or empty
    rank: bytes  # the lines of one model run in this order
    position: int  # of its first byte in the file
    size: int  # of its body


LineGroup = list[Line | LineError]


class _Request(Struct):
    """One line of the file."""

    custom_id: Annotated[str, Meta(min_length=1, max_length=1024)]
    method: str
    url: str
    body: Raw


class _Body(Struct):
    """The fields of a line's body that are looked at before it is run, each as unparsed JSON."""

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

    def prompt_fields(self) -> list[Raw]:
        """The fields that decide the prompt, in the order in which they do."""
        return [
            self.cache_salt,
            self.tools,
            self.instructions,
            self.previous_response_id,
            self.messages,
            self.prompt,
            self.input,
        ]


class Validation:
    """Counts the requests of a file as its groups come, and keeps the first errors."""

    def __init__(self) -> None:
        self.is_over = False  # the rest of the file would change nothing
        self._errors: list[LineError] = []
        self._first_lines: dict[bytes, int] = {}  # by the digest of each custom_id

    @property
    def requests(self) -> int:
        return len(self._first_lines)

    @property
    def errors(self) -> list[LineError]:
        if not (self.requests or self._errors):
            return [LineError("empty_file", "The input file holds no request.")]
        return self._errors

    def add(self, group: LineGroup) -> None:
        for line in group:
            number = line.line if isinstance(line, LineError) else line.number
            if self.requests + len(self._errors) == MOST_REQUESTS:
                message = f"A batch takes at most {MOST_REQUESTS:,} requests, and line {number} is one more."
                self._errors.append(LineError("too_many_requests", message, number))
            elif isinstance(line, LineError):
                self._errors.append(line)
            else:
                self._count(line)
            if len(self._errors) == _MOST_ERRORS or self.requests + len(self._errors) > MOST_REQUESTS:
                self.is_over = True
                return

    def _count(self, line: Line) -> None:
        """Counts a request, unless an earlier one has its custom_id."""
        first = self._first_lines.setdefault(_digest(line.custom_id), line.number)
        if first != line.number:
            message = f"Line {line.number} has the same custom_id as line {first}."
            self._errors.append(LineError("duplicate_custom_id", message, line.number, "custom_id"))


class BatchInput:
    """The input file of a batch for one endpoint. Its methods wait for the disk."""

    def __init__(self, path: Path, endpoint: str, most_body_bytes: int, converted: bytes | None = None) -> None:
        """`converted` is read in place of the file, where `converted_input` gives it."""
        self._path = path
        self._converted = converted
        self._endpoint = endpoint
        self._most_body_bytes = most_body_bytes

    def groups(self) -> Iterator[LineGroup]:
        """The lines, in groups that are quick to read. Empty lines count in the numbers, as they do in an editor."""
        group: LineGroup = []
        longest = self._most_body_bytes + _ENVELOPE_BYTES
        number = 0
        size = 0
        try:
            with self._open() as file:
                position = 0
                while line := file.readline(longest):
                    number += 1
                    size += _LINE_BYTES + len(line)
                    if len(line) == longest and not line.endswith(b"\n"):
                        group.append(self._too_long(number))
                        while line and not line.endswith(b"\n"):
                            line = file.readline(_GROUP_BYTES)
                    elif entry := self._parse(line, number, position):
                        group.append(entry)
                    position = file.tell()
                    if size > _GROUP_BYTES:
                        yield group
                        group = []
                        size = 0
        except FileNotFoundError:
            group.append(_MISSING)
        yield group

    def body(self, line: Line) -> bytes | None:
        """Reads the body of a line again. None if the file has gone."""
        try:
            with self._open() as file:
                file.seek(line.position)
                text = _text_of(file.readline())
        except FileNotFoundError:
            return None
        return bytes(msgspec.json.decode(text, type=_Request).body)

    def _open(self) -> BinaryIO:
        return self._path.open("rb") if self._converted is None else io.BytesIO(self._converted)

    def _parse(self, line: bytes, number: int, position: int) -> Line | LineError | None:
        """The request on a line, or what is wrong with it. None for an empty line."""

        def error(code: str, problem: str, param: str | None = None) -> LineError:
            return LineError(code, f"Line {number} {problem}.", number, param)

        try:
            text = _text_of(line)
            if not text:
                return None
            request = msgspec.json.decode(text, type=_Request)
            if bytes(memoryview(request.body)[:1]) != b"{":
                return error("invalid_request", "has a body that is not an object", "body")
            body = msgspec.json.decode(request.body, type=_Body)
        except UnicodeError:
            return error("invalid_json_line", _NOT_UTF8)
        except msgspec.ValidationError as problem:
            return error("invalid_request", f"is not a request with a custom_id, a method, a url and a body: {problem}")
        except (msgspec.DecodeError, RecursionError) as problem:
            return error("invalid_json_line", _why_not_json(line, problem))
        if request.method.upper() != "POST":
            return error(
                "invalid_method", f"has the method {request.method[:20]!r}, where only POST is taken", "method"
            )
        if request.url != self._endpoint:
            problem_text = f"has the url {request.url[:100]!r}, but the batch's endpoint is {self._endpoint}"
            return error("mismatched_endpoint", problem_text, "url")
        for name, value in {"stream": body.stream, "background": body.background}.items():
            if bytes(value) not in (b"", b"null", b"false"):
                return error("invalid_request", f"sets {name!r}, which a batch cannot take", f"body.{name}")
        if len(request.body) > self._most_body_bytes:
            return self._too_long(number)
        return Line(
            number=number,
            custom_id=request.custom_id,
            model=bytes(body.model)[:_MODEL_BYTES].decode(errors="replace"),
            rank=_rank(b"\0".join(map(bytes, body.prompt_fields()))),
            position=position,
            size=len(request.body),
        )

    def _too_long(self, number: int) -> LineError:
        message = f"Line {number} is larger than {self._most_body_bytes} bytes (max-body-bytes)."
        return LineError("request_too_large", message, number)


def converted_input(path: Path) -> bytes | None:
    """The input of a stored batch as UTF-8, or None if it needs no converting.

    Records of format 1 may hold an unfinished batch whose file was accepted in UTF-16. The file stays as it came.
    """
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        return None if encoding.startswith("utf-8") else path.read_text(encoding).encode()
    except FileNotFoundError:  # which reading its lines reports
        return None


def _text_of(line: bytes) -> str:
    """A line without the space around it or a BOM. Any line may have one, since joined files keep theirs."""
    return line.decode("utf-8-sig").strip()


def _why_not_json(line: bytes, problem: Exception) -> str:
    """Completes a sentence about a line that the parser refused, with the cause if it is how the file was saved."""
    if b"\0" in line:  # as in UTF-16
        return _NOT_UTF8
    if b"}\r{" in line:
        return "holds several requests parted by bare carriage returns. Save the file with LF or CRLF line ends"
    return f"is not JSON: {problem}"


def _digest(custom_id: str) -> bytes:
    return hashlib.sha256(custom_id.encode()).digest()


def _rank(prompt: bytes) -> bytes:
    """A key that sorts prompts which begin alike next to each other: a short hash of each ever longer piece."""
    rank = b""
    start = 0
    while start < len(prompt):
        end = start + max(64, start // 8)
        rank += xxhash.xxh32_digest(prompt[start:end])[:3]
        start = end
    return rank
