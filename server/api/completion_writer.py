"""What the replies of OpenAI's two completion protocols share."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, ClassVar

from msgspec import UNSET, Meta, Struct, UnsetType

from server.api.generation_body import StreamOptions
from server.api.token_details import DetailFields, TokenWording
from server.background import in_thread
from server.errors import ApiError
from server.http.error_reply import openai_error
from server.http.reply import encode_json
from server.inference.generation import Generation
from server.text.delta import Delta

_FEW_LOGPROBS = 17  # a step's tokens with all its drafts
_WHEN_ASKED = Meta(description="In a stream, only with stream_options.include_usage.")
_DONE = b"data: [DONE]\n\n"


class CachedTokens(Struct):
    cached_tokens: int


class ReasoningTokens(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class Envelope(Struct, tag_field="object"):
    id: str
    created: int
    model: str
    choices: list[Any]
    usage: Annotated[Usage | UnsetType | None, _WHEN_ASKED] = UNSET


class CompletionWriter(ABC):
    id_prefix: ClassVar[str]
    whole_shape: ClassVar[type[Envelope]]
    chunk_shape: ClassVar[type[Envelope]]

    def __init__(self, generation: Generation, options: StreamOptions, details: DetailFields) -> None:
        self._generation = generation
        self._options, self._details = options, details
        self._wording = TokenWording(generation.tokenizer, details.return_tokens_as_token_ids)
        self._tells_of_prompt = details.return_token_ids or details.prompt_logprobs is not None
        self._heading = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time()), generation.model_name
        self._chunk_start, self._chunk_end = self._around(self.chunk_shape, None if options.include_usage else UNSET)

    @abstractmethod
    def _choice(self, choice: Delta) -> Struct: ...

    @abstractmethod
    def _events(self, delta: Delta) -> bytes: ...

    async def _beside_choices(self) -> dict[str, Any]:
        """Further fields of a whole reply."""
        return {}

    async def whole(self, choices: list[Delta]) -> AsyncIterator[bytes]:
        start, end = self._around(self.whole_shape, self._usage(), **await self._beside_choices())
        yield start
        for place, choice in enumerate(choices):
            yield b"," * bool(place) + await self._paced(lambda each: encode_json(self._choice(each)), choice)
        yield end

    async def events(self, delta: Delta) -> bytes:
        return await self._paced(self._events, delta)

    async def ending(self) -> bytes:
        return self._full_chunk([], self._usage()) + _DONE if self._options.include_usage else _DONE

    async def failure(self, error: ApiError) -> bytes:
        return b"data: " + encode_json(openai_error(error)) + b"\n\n" + _DONE

    def _of_prompt(self, position: int) -> dict[str, Any]:
        job, details, fields = self._generation.jobs[position], self._details, dict[str, Any]()
        if details.return_token_ids:
            fields["prompt_token_ids"] = job.tokens
        if details.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._wording.of_prompt(job, details.prompt_logprobs)
        return fields

    def _token_ids(self, delta: Delta) -> list[int] | UnsetType:
        return delta.tokens if self._details.return_token_ids else UNSET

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

    def _around(self, shape: type[Envelope], usage: Usage | UnsetType | None, **more: Any) -> tuple[bytes, bytes]:
        """The JSON before and after the choices."""
        start, _, end = encode_json(shape(*self._heading, [], usage, **more)).partition(b'"choices":[]')
        return start + b'"choices":[', b"]" + end

    def _chunk(self, choice: Struct, **more: Any) -> bytes:
        if self._options.continuous_usage_stats and self._options.include_usage:
            return self._full_chunk([choice], self._usage(), **more)
        if more:
            return self._full_chunk([choice], None if self._options.include_usage else UNSET, **more)
        return b"".join((b"data: ", self._chunk_start, encode_json(choice), self._chunk_end, b"\n\n"))

    def _full_chunk(self, choices: list[Struct], usage: Usage | UnsetType | None, **more: Any) -> bytes:
        return b"data: %b\n\n" % encode_json(self.chunk_shape(*self._heading, choices, usage, **more))

    def _usage(self) -> Usage:
        used = self._generation.usage
        details = CachedTokens(used.cached_tokens), ReasoningTokens(used.reasoning_tokens)
        return Usage(used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens, *details)
