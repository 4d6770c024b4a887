"""Reads a request's body as JSON, whatever its Content-Type, within the limits on size, depth and time."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from config.settings import Settings
from server.errors import ApiError
from server.http.body_memory import BodyMemory
from server.http.request_log import caller_of

Body = TypeVar("Body", bound=BaseModel)

SMALL_BYTES = 1 << 16  # below this, parsing is quicker than a trip to a thread, and a socket's buffers hold more
_MAX_CONTAINERS = 50_000  # 16 MiB of empty messages would take most of a minute and a gigabyte to refuse
_MAX_VALUES = 1 << 21  # parsing holds the GIL and takes up to 100 bytes for each
_MAX_FIELDS = 300_000  # more expensive still; enough for a logit_bias over the largest vocabularies
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
_SOUND_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..", re.IGNORECASE)
_LONE_SURROGATE = re.compile(rb"\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_STEP = np.zeros(256, np.int8)  # what each byte adds to the depth of nesting
_DEPTH_STEP[list(b"[{")] = 1
_DEPTH_STEP[list(b"]}")] = -1
body_memory = BodyMemory()
# Parsing takes many times a body's size, and holds the GIL, so more threads would only add memory.
_parser = ThreadPoolExecutor(1, "body")


async def read_body(request: Request, model: type[Body], settings: Settings, copy: bytearray | None = None) -> Body:
    """Receives an HTTP request's body and parses it. `copy` gets its bytes too."""
    data = bytearray()
    try:
        await _receive(request, data, settings)
        if copy is not None:
            copy += data
        return await _parse_beside(data, model, settings.max_json_depth)
    finally:
        data.clear()  # an error's traceback may keep this frame until the next collection


async def parse_within_limits(data: bytes, model: type[Body], settings: Settings, tenant: str) -> Body:
    """Parses a body that did not come over HTTP, under the same limits. Its memory counts until the task ends."""
    _admit(len(data), settings, tenant)
    return await _parse_beside(data, model, settings.max_json_depth)


async def _receive(request: Request, data: bytearray, settings: Settings) -> None:
    """Adds a request's body to `data` as it arrives, within the limits on its size and its time."""
    if int(request.headers.get("content-length", 0)) > settings.max_body_bytes:
        raise _too_large(settings)
    coding = request.headers.get("content-encoding", "").lower()
    if coding in _COMPRESSIONS:
        raise ApiError(415, f"The request body is compressed with {coding}. Send it uncompressed.")
    tenant = caller_of(request.scope).tenant
    seconds = settings.slow_client_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                _admit(len(data) + len(chunk), settings, tenant)
                data += chunk
    except ClientDisconnect:
        raise ApiError(400, "The client left before it had sent the whole body.") from None
    except TimeoutError:
        message = f"The request body did not arrive within {seconds:g} seconds (slow-client-timeout)."
        raise ApiError(408, message, code="request_timeout") from None


def _admit(size: int, settings: Settings, tenant: str) -> None:
    """Refuses a body of this size if it is too large, alone or beside the others in memory."""
    if size > settings.max_body_bytes:
        raise _too_large(settings)
    if size >= SMALL_BYTES:
        body_memory.hold(size, tenant, settings.max_body_bytes)


def _too_large(settings: Settings) -> ApiError:
    return ApiError(413, f"The request body is larger than {settings.max_body_bytes} bytes (max-body-bytes).")


async def _parse_beside(data: bytes | bytearray, model: type[Body], max_depth: int) -> Body:
    """Parses a body, and does so off the event loop if it is large."""
    if len(data) < SMALL_BYTES:
        return parse_body(bytes(data), model, max_depth)

    def parse() -> Body | ApiError:
        try:
            return parse_body(bytes(data), model, max_depth)
        except ApiError as error:
            return error.copy()  # its traceback's frames hold all that was parsed

    parsed = await asyncio.get_running_loop().run_in_executor(_parser, parse)
    if isinstance(parsed, ApiError):
        raise parsed
    return parsed


def parse_body(data: bytes, model: type[Body], max_depth: int) -> Body:
    """The model that a body's JSON holds. Raises a 400 that says what is wrong with it."""
    return validated(_parse_object(data, max_depth), model)


def validated(fields: dict[str, Any], model: type[Body], within: str = "") -> Body:
    """Checks fields against a model, or raises a 400 that names the first wrong one. `within` is their place."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in problem["loc"])
        param = (within + path).removeprefix(".").removesuffix(".[key]")
        if problem["type"] == "missing":
            raise ApiError(400, f"{param!r} is required.", param, "missing_required_parameter") from None
        reason = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise ApiError(400, f"Invalid {param!r}: {reason.removeprefix('Value error, ')}.", param) from None


def _parse_object(data: bytes, max_depth: int) -> dict[str, Any]:
    try:
        content = json.loads(data, cls=_LimitedDecoder, max_depth=max_depth)  # takes UTF-8 or UTF-16, and a BOM
    except UnicodeError as error:
        raise ApiError(400, f"The request body is not valid UTF-8 or UTF-16 text: {error}. Send it as UTF-8.") from None
    if not isinstance(content, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    return content


class _LimitedDecoder(json.JSONDecoder):
    """Parses the text that `json.loads` has made of a body, within the limits on its structure.

    The parsing is msgspec's, which is quicker, and refuses NaN, infinities and lone surrogates.
    """

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth

    def decode(self, text: str) -> Any:  # type: ignore[override]
        data = text.encode()
        _check_structure(data, self._max_depth)
        try:
            return msgspec.json.decode(data)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            lone = _LONE_SURROGATE.search(_SOUND_ESCAPE.sub(b"", data))  # the parser may call this truncated input
            reason = f"{lone[0].decode()} is half of a surrogate pair" if lone else error
            raise ApiError(400, f"The request body is not valid JSON: {reason}.") from None


def _check_structure(data: bytes, max_depth: int) -> None:
    """Refuses JSON that is too deep or holds too much, by its punctuation, before any parser recurses or builds."""
    separators = data.count(b",") + data.count(b":")
    if data.count(b"[") + data.count(b"{") <= min(max_depth, _MAX_CONTAINERS) and separators <= _MAX_FIELDS:
        return
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(without_escapes.translate(None, _NOT_STRUCTURE), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    marks = marks[~is_in_string]
    if np.count_nonzero(marks == ord(",")) >= _MAX_VALUES:
        raise ApiError(400, f"The request body holds more than {_MAX_VALUES} values.")
    if np.count_nonzero(marks == ord(":")) > _MAX_FIELDS:
        raise ApiError(400, f"The request body holds more than {_MAX_FIELDS} fields.")
    steps = _DEPTH_STEP[marks]
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > max_depth:
        raise ApiError(400, f"The request body nests more than {max_depth} levels deep (max-json-depth).")
    if np.count_nonzero(steps > 0) > _MAX_CONTAINERS:
        raise ApiError(400, f"The request body holds more than {_MAX_CONTAINERS} objects and arrays.")
