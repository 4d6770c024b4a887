"""What the replies of OpenAI's two completion protocols share."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

from server.api.generation_body import StreamOptions
from server.background import in_thread
from server.errors import ApiError
from server.http.error_reply import openai_error
from server.http.reply import encode_json
from server.inference.generation import Generation
from server.text.delta import Delta

_FEW_LOGPROBS = 17  # a step's tokens with all its drafts
_DONE = b"data: [DONE]\n\n"


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI's stand-in for it is -9999."""
    return logprob if logprob > -9999.0 else -9999.0


def token_label(data: bytes) -> str:
    """A token's text or, for part of a character, its bytes: two such tokens must not look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionWriter(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, options: StreamOptions) -> None:
        self._generation = generation
        self._options = options
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.model_name,
        }
        self._chunk_start = b"data: " + encode_json(self._envelope)[:-1] + b',"choices":['
        self._chunk_end = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

    @abstractmethod
    def _choice(self, choice: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def _events(self, delta: Delta) -> bytes: ...

    async def whole(self, choices: list[Delta]) -> AsyncIterator[bytes]:
        yield encode_json(self._envelope | {"object": self.whole_object})[:-1] + b',"choices":['
        for place, choice in enumerate(choices):
            yield b"," * bool(place) + await self._paced(lambda each: encode_json(self._choice(each)), choice)
        yield b'],"usage":' + encode_json(self._usage()) + b"}"

    async def events(self, delta: Delta) -> bytes:
        return await self._paced(self._events, delta)

    async def ending(self) -> bytes:
        return self._chunk_start + self._end_with_usage() + _DONE if self._options.include_usage else _DONE

    async def failure(self, error: ApiError) -> bytes:
        return b"data: " + encode_json(openai_error(error)) + b"\n\n" + _DONE

    def _is_long(self, delta: Delta) -> bool:
        return len(delta.logprobs) > _FEW_LOGPROBS

    async def _paced(self, word: Callable[[Delta], bytes], delta: Delta) -> bytes:
        """Long wording leaves the loop, and then rests as long as it took, since it shares cores with the worker."""
        if not self._is_long(delta):
            return word(delta)
        started = time.monotonic()
        worded = await in_thread(word, delta)
        await asyncio.sleep(time.monotonic() - started)
        return worded

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        continuous = self._options.continuous_usage_stats and self._options.include_usage
        return self._chunk_start + encode_json(choice) + (self._end_with_usage() if continuous else self._chunk_end)

    def _end_with_usage(self) -> bytes:
        return b'],"usage":' + encode_json(self._usage()) + b"}\n\n"

    def _usage(self) -> dict[str, Any]:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
