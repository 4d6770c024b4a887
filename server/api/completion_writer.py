"""What the replies of OpenAI's two completion protocols share."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from msgspec import UNSET, Meta, Struct, UnsetType

from server.api.generation_body import StreamOptions
from server.api.token_details import DetailFields, TokenWording
from server.errors import ApiError, openai_error
from server.inference.generation import Generation
from server.inference.reply import ChoiceByChoice, EndOfStream, Writer, write_in_thread
from server.text.delta import Delta

_FEW_LOGPROBS = 17  # a step's tokens with all its drafts
_WHEN_ASKED = Meta(description="In a stream, only with stream_options.include_usage.")


class CachedTokens(Struct):
    cached_tokens: int


class ReasoningTokens(Struct):
    reasoning_tokens: int


class Usage(Struct):
    """The tokens that a request has taken."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class Envelope(Struct, tag_field="object"):
    """What surrounds the choices, in a whole reply and in each chunk of a stream."""

    id: str
    created: int
    model: str
    choices: list[Any]
    usage: Annotated[Usage | UnsetType | None, _WHEN_ASKED] = UNSET


class CompletionWriter(Writer):
    """The base of the writers for chat and text completions. It puts the envelope and the usage around a choice."""

    id_prefix: ClassVar[str]
    whole_shape: ClassVar[type[Envelope]]
    chunk_shape: ClassVar[type[Envelope]]

    def __init__(self, generation: Generation, options: StreamOptions, details: DetailFields) -> None:
        self._generation = generation
        self._options = options
        self._details = details
        self._wording = TokenWording(generation.tokenizer, details.return_tokens_as_token_ids)
        self._tells_of_prompt = details.return_token_ids or details.prompt_logprobs is not None
        self._id = f"{self.id_prefix}-{generation.identity.hex}"
        self._created = generation.identity.created
        self._model = generation.model_name
        self._has_usage_in_every_chunk = options.continuous_usage_stats and options.include_usage
        self._no_usage = None if options.include_usage else UNSET  # what a chunk without usage holds

    @abstractmethod
    def _choice(self, choice: Delta) -> Struct:
        """One choice of a whole reply."""

    async def _beside_choices(self) -> dict[str, Any]:
        """Further fields of a whole reply."""
        return {}

    async def whole(self, choices: list[Delta]) -> ChoiceByChoice:
        further = await self._beside_choices()
        envelope = self.whole_shape(self._id, self._created, self._model, [], self._usage(), **further)
        return ChoiceByChoice(envelope, self._one_by_one(choices))

    async def ending(self) -> list[Struct]:
        if self._options.include_usage:
            return [self.chunk_shape(self._id, self._created, self._model, [], self._usage()), EndOfStream()]
        return [EndOfStream()]

    async def failure(self, error: ApiError) -> list[Struct]:
        return [openai_error(error), EndOfStream()]

    def is_expensive(self, delta: Delta) -> bool:
        return len(delta.logprobs) > _FEW_LOGPROBS

    async def _one_by_one(self, choices: list[Delta]) -> AsyncIterator[Struct]:
        for choice in choices:
            if self.is_expensive(choice):
                yield await write_in_thread(self._choice, choice)
            else:
                yield self._choice(choice)

    def _prompt_details(self, position: int) -> dict[str, Any]:
        """The fields that tell of one prompt's tokens, as far as the request asks for them."""
        prompt = self._generation.prompts[position]
        fields: dict[str, Any] = {}
        if self._details.return_token_ids:
            fields["prompt_token_ids"] = prompt.tokens
        if self._details.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._wording.of_prompt(prompt, self._details.prompt_logprobs)
        return fields

    def _token_ids(self, delta: Delta) -> list[int] | UnsetType:
        return delta.tokens if self._details.return_token_ids else UNSET

    def _chunk(self, choice: Struct, **further: Any) -> Envelope:
        """The event that carries what one choice has gained."""
        usage = self._usage() if self._has_usage_in_every_chunk else self._no_usage
        return self.chunk_shape(self._id, self._created, self._model, [choice], usage, **further)

    def _usage(self) -> Usage:
        used = self._generation.usage
        return Usage(
            prompt_tokens=used.prompt_tokens,
            completion_tokens=used.completion_tokens,
            total_tokens=used.prompt_tokens + used.completion_tokens,
            prompt_tokens_details=CachedTokens(used.cached_tokens),
            completion_tokens_details=ReasoningTokens(used.reasoning_tokens),
        )
