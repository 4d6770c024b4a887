"""What OpenAI's two completion protocols share: request fields, the envelope of a reply, and the shape of errors."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from server.background import in_thread
from server.errors import ApiError, unsupported
from server.generation import Generation
from server.model_defaults import API_DEFAULTS
from server.protocols.caller_fields import CallerFields
from server.protocols.output_format import ResponseFormat, StructuredOutputs, output_format
from server.reply import encode_json
from server.request import Delta, GenerationRequest
from server.sampling_fields import Fields, SamplingFields

MAX_TOP_LOGPROBS = 20
_FEW_LOGPROBS = 17  # a step's tokens with all its drafts
_DONE = b"data: [DONE]\n\n"

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[list[_Stop], Field(max_length=64, fail_fast=True)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(
        default=False, description="With include_usage, puts the usage so far in every chunk."
    )


class GenerationBody(SamplingFields, CallerFields):
    # Known fields that would change the answer, each with the values at which it does not. Empty values never do.
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "bad_words": (),
        "allowed_token_ids": (),
        "use_beam_search": (),
        "truncate_prompt_tokens": (),
        "prompt_logprobs": (),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, description="-1 is the same as none.")
    stop: Annotated[Stops, BeforeValidator(_listed, json_schema_input_type=_Stop | Stops)] = Field([])
    stop_token_ids: TokenIds = Field(default_factory=list)
    min_tokens: int = Field(0, ge=0, description="No stop token or stop string ends a reply within this many tokens.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.unsupported_fields.items():
            if data.get(name) and data[name] not in harmless:
                raise unsupported(name)
        if data.get("best_of") not in (None, 1, data.get("n")):
            raise unsupported("best_of", "A 'best_of' other than 'n'")
        return data

    def _request(self, **specific: Any) -> GenerationRequest:
        return GenerationRequest(
            model=self.model,
            sampling={name: value for name in API_DEFAULTS if (value := getattr(self, name)) is not None},
            min_tokens=self.min_tokens,
            output_format=output_format(self.response_format, self.structured_outputs),
            n=self.n,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=self.logit_bias,
            stop=tuple(filter(None, self.stop)),
            stop_token_ids=frozenset(self.stop_token_ids),
            include_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **specific,
        )


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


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

    def __init__(self, generation: Generation, model: str, options: StreamOptions) -> None:
        self._generation = generation
        self._options = options
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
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
        return b"data: " + encode_json(error_body(error)) + b"\n\n" + _DONE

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
