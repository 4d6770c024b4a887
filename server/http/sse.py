"""Server-sent events: the form that a typed event takes in an HTTP stream."""

from functools import cache

import msgspec
from msgspec import Struct

from server.inference.reply import EndOfStream

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise gather the chunks
]
KEEP_ALIVE = b": keep-alive\n\n"

_encode = msgspec.json.Encoder().encode


def frame(event: Struct) -> bytes:
    """One event as a server-sent event. If its JSON has a `type`, as in Responses and Messages, that is its name."""
    opening = _opening_of(type(event))
    if opening:
        return b"%b%b\n\n" % (opening, _encode(event))
    if isinstance(event, EndOfStream):
        return b"data: [DONE]\n\n"
    return b"event: %b\ndata: %b\n\n" % (event.type.encode(), _encode(event))  # type: ignore[attr-defined]


@cache  # asking a class is too slow to do for every token
def _opening_of(shape: type[Struct]) -> bytes | None:
    """What comes before the JSON in every event of a class, or None if the class alone does not tell."""
    if shape is EndOfStream or "type" in shape.__struct_fields__:
        return None
    config = shape.__struct_config__
    if config.tag_field == "type":
        return f"event: {config.tag}\ndata: ".encode()
    return b"data: "
