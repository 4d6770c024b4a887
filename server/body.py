"""Reads a request's body as JSON, whatever its Content-Type, within the limits on size and depth."""

import asyncio
import json
import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from config.settings import Settings
from server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)

_PARSE_IN_LOOP_BYTES = 1 << 16  # below this, parsing is quicker than a trip to a thread
_MAX_CONTAINERS = 50_000  # 16 MiB of empty messages would take most of a minute and a gigabyte to refuse
_SOUND_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..", re.IGNORECASE)
_LONE_SURROGATE = re.compile(rb"\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


async def read_body(request: Request, model: type[Body], settings: Settings) -> Body:
    most = settings.max_body_bytes
    too_large = ApiError(413, f"The request body is larger than {most} bytes (max-body-bytes).")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > most:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The client left before it had sent the whole body.") from None
    if len(data) < _PARSE_IN_LOOP_BYTES:
        return parse_body(bytes(data), model, settings.max_json_depth)
    return await asyncio.to_thread(parse_body, bytes(data), model, settings.max_json_depth)


def parse_body(data: bytes, model: type[Body], max_depth: int) -> Body:
    try:
        return model.model_validate(_parse_object(data, max_depth))
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in problem["loc"])
        param = path.removeprefix(".").removesuffix(".[key]")
        if problem["type"] == "missing":
            raise ApiError(400, f"{param!r} is required.", param, "missing_required_parameter") from None
        reason = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise ApiError(400, f"Invalid {param!r}: {reason.removeprefix('Value error, ')}.", param) from None


def _parse_object(data: bytes, max_depth: int) -> dict[str, Any]:
    try:
        data = data.decode(json.detect_encoding(data)).encode()
        _check_structure(data, max_depth)
        content = msgspec.json.decode(data)  # refuses NaN, infinities and lone surrogates
    except UnicodeError as error:
        raise ApiError(400, f"The request body is not valid UTF-8 or UTF-16 text: {error}.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        lone = _LONE_SURROGATE.search(_SOUND_ESCAPE.sub(b"", data))  # the parser may call this truncated input
        reason = f"{lone[0].decode()} is half of a surrogate pair" if lone else error
        raise ApiError(400, f"The request body is not valid JSON: {reason}.") from None
    if not isinstance(content, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    return content


def _check_structure(data: bytes, max_depth: int) -> None:
    """Counts the brackets outside strings, before any parser recurses into them or builds what they enclose."""
    if data.count(b"[") + data.count(b"{") <= min(max_depth, _MAX_CONTAINERS):
        return
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    steps = _DEPTH_STEP[marks[~np.logical_xor.accumulate(marks == ord('"'))]]
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > max_depth:
        raise ApiError(400, f"The request body nests more than {max_depth} levels deep (max-json-depth).")
    if np.count_nonzero(steps > 0) > _MAX_CONTAINERS:
        raise ApiError(400, f"The request body holds more than {_MAX_CONTAINERS} objects and arrays.")
