"""The reply of OpenAI's chat completions, whole or as chunks."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from server.api.chat.body import ChatBody
from server.api.completion_writer import CompletionWriter, Envelope
from server.api.token_details import ChosenToken, PromptLogprobs
from server.background import in_thread
from server.inference.generation import Generation
from server.text.delta import CallDelta as CallPart
from server.text.delta import Delta, Finish


class ChatLogprobs(Struct):
    content: list[ChosenToken]
    refusal: None = None


class ReplyFunction(Struct):
    name: str
    arguments: str


class ReplyCall(Struct, tag="function"):
    id: str
    function: ReplyFunction


class ReplyCustom(Struct):
    name: str
    input: str


class ReplyCustomCall(Struct, tag="custom"):
    id: str
    custom: ReplyCustom


class ReplyMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None = None
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ReplyCall | ReplyCustomCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish
    token_ids: list[int] | UnsetType = UNSET


class _ChatEnvelope(Envelope):
    """The envelope with vLLM's details of the prompt. In a stream, only the first chunk has them."""

    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class ChatReply(_ChatEnvelope, tag="chat.completion"):
    choices: list[ChatChoice]


class FunctionDelta(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class CustomDelta(Struct):
    input: str
    name: str | UnsetType = UNSET


class CallDelta(Struct):
    """A piece of a tool call. A call's first piece has its id, type and name."""

    index: int
    function: FunctionDelta | UnsetType = UNSET
    custom: CustomDelta | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET


class ChatDelta(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[CallDelta] | UnsetType = UNSET


class ChunkChoice(Struct):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: Finish | None = None
    token_ids: list[int] | UnsetType = UNSET


class ChatChunk(_ChatEnvelope, tag="chat.completion.chunk"):
    choices: list[ChunkChoice]


class ChatWriter(CompletionWriter):
    """Writes a generation as a chat completion."""

    id_prefix = "chatcmpl"
    whole_shape = ChatReply
    chunk_shape = ChatChunk

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body.stream_options, body)
        self._shows_thinking = body.shows_thinking
        self._announced: set[int] = set()  # the choices whose first chunk has been written

    async def _beside_choices(self) -> dict[str, Any]:
        return await in_thread(self._prompt_details, 0) if self._tells_of_prompt else {}

    def is_expensive(self, delta: Delta) -> bool:
        return super().is_expensive(delta) or (self._tells_of_prompt and not self._announced)

    def _choice(self, choice: Delta) -> ChatChoice:
        assert choice.finish
        calls = [_whole_call(call) for call in choice.calls]
        content = None if calls and not choice.text else choice.text
        message = ReplyMessage(content, reasoning=self._reasoning(choice), tool_calls=calls or UNSET)
        return ChatChoice(choice.index, message, self._logprobs(choice), choice.finish, self._token_ids(choice))

    def events(self, delta: Delta) -> list[Struct]:
        events: list[Struct] = []
        if delta.index not in self._announced:
            prompt_details = {} if self._announced else self._prompt_details(0)
            self._announced.add(delta.index)
            opening = ChunkChoice(delta.index, ChatDelta(role="assistant", content=""))
            events.append(self._chunk(opening, **prompt_details))
        token_ids = self._token_ids(delta)
        reasoning = self._reasoning(delta)
        if reasoning or delta.calls:
            calls = [_call_delta(call) for call in delta.calls]
            gained = ChatDelta(content=delta.text or UNSET, reasoning=reasoning, tool_calls=calls or UNSET)
        elif delta.text or delta.logprobs or delta.finish or token_ids:
            gained = ChatDelta(content=delta.text)
        else:
            return events
        events.append(self._chunk(ChunkChoice(delta.index, gained, self._logprobs(delta), delta.finish, token_ids)))
        return events

    def _reasoning(self, delta: Delta) -> str | UnsetType:
        return delta.reasoning if delta.reasoning and self._shows_thinking else UNSET

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if not delta.logprobs:
            return None
        return ChatLogprobs(list(map(self._wording.chosen, delta.tokens, delta.logprobs)))


def _whole_call(call: CallPart) -> ReplyCall | ReplyCustomCall:
    if call.custom:
        return ReplyCustomCall(call.id, ReplyCustom(call.name, call.arguments))
    return ReplyCall(call.id, ReplyFunction(call.name, call.arguments))


def _call_delta(part: CallPart) -> CallDelta:
    """A piece of a call, for a chunk. The SDKs join what a stream repeats, so its id and name are sent only once."""
    delta = CallDelta(part.index)
    if part.custom:
        delta.custom = CustomDelta(part.arguments, part.name or UNSET)
    else:
        delta.function = FunctionDelta(part.arguments, part.name or UNSET)
    if part.id:
        delta.id = part.id
        delta.type = "custom" if part.custom else "function"
    return delta
