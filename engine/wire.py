"""Frames messages for the socket pair: four bytes of length, then MessagePack."""

import functools
from typing import Any, Generic, TypeVar, cast

import msgspec

Message = TypeVar("Message")

_HEADER = 4
_encoder = msgspec.msgpack.Encoder(enc_hook=lambda packed: packed.data)  # a TokenSet or a TokenBias


@functools.lru_cache(8)
def _unpack(kind: type, data: bytes) -> object:
    """Rebuilds a TokenSet or a TokenBias.

    A request's prompts come one by one with the same lists of tokens, and the cache lets them share one copy.
    """
    return kind(data)


def frame(message: msgspec.Struct) -> bytes:
    """The bytes to send for a message."""
    body = _encoder.encode(message)
    return len(body).to_bytes(_HEADER, "little") + body


class Unframer(Generic[Message]):
    """Turns bytes, however they were cut, back into messages."""

    def __init__(self, union: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(union, dec_hook=cast(Any, _unpack))
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Takes the next bytes in, and returns the messages that they complete."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER:
            end = _HEADER + int.from_bytes(self._buffer[:_HEADER], "little")
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_HEADER:end]))
            del self._buffer[:end]
        return messages
