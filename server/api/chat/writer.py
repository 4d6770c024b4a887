"""Words the reply of OpenAI's chat completions."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from server.api.completion_writer import CompletionWriter, Envelope, finite, token_label
from server.api.generation_body import StreamOptions
from server.inference.generation import Generation
from server.text.delta import Delta, Finish


class TokenLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(Struct):
    content: list[ChosenToken]
    refusal: None = None


class ReplyFunction(Struct):
    name: str
    arguments: str


class ReplyCall(Struct, tag="function"):
    id: str
    function: ReplyFunction


class ReplyMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None = None
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ReplyCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish


class ChatReply(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]


class FunctionDelta(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class CallDelta(Struct):
    """A call's first delta has its id, type and name."""

    index: int
    function: FunctionDelta
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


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


class ChatChunk(Envelope, tag="chat.completion.chunk"):
    choices: list[ChunkChoice]


class ChatWriter(CompletionWriter):
    id_prefix, whole_shape, chunk_shape = "chatcmpl", ChatReply, ChatChunk

    def __init__(self, generation: Generation, options: StreamOptions) -> None:
        super().__init__(generation, options)
        self._announced: set[int] = set()

    def _choice(self, choice: Delta) -> ChatChoice:
        assert choice.finish
        calls = [ReplyCall(call.id, ReplyFunction(call.name, call.arguments)) for call in choice.calls]
        content = None if calls and not choice.text else choice.text
        message = ReplyMessage(content, reasoning=choice.reasoning or UNSET, tool_calls=calls or UNSET)
        return ChatChoice(choice.index, message, self._logprobs(choice), choice.finish)

    def _events(self, delta: Delta) -> bytes:
        events = b""
        if delta.index not in self._announced:
            self._announced.add(delta.index)
            events = self._chunk(ChunkChoice(delta.index, ChatDelta("assistant", "")))
        if delta.reasoning or delta.calls:
            gained = ChatDelta(UNSET, delta.text or UNSET, delta.reasoning or UNSET, _calls(delta) or UNSET)
        elif delta.text or delta.logprobs or delta.finish:
            gained = ChatDelta(UNSET, delta.text)
        else:
            return events
        return events + self._chunk(ChunkChoice(delta.index, gained, self._logprobs(delta), delta.finish))

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if not delta.logprobs:
            return None
        content = [
            ChosenToken(*self._entry(token, logprob.value), [TokenLogprob(*self._entry(*top)) for top in logprob.top])
            for token, logprob in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return ChatLogprobs(content)

    def _entry(self, token: int, logprob: float) -> tuple[str, float, list[int]]:
        data = self._generation.tokenizer.token_bytes(token)
        return token_label(data), finite(logprob), list(data)


def _calls(delta: Delta) -> list[CallDelta]:
    """The SDKs join what a stream repeats, so a call's id and name are sent only once."""
    return [
        CallDelta(part.index, FunctionDelta(part.arguments, part.name), part.id, "function")
        if part.id
        else CallDelta(part.index, FunctionDelta(part.arguments))
        for part in delta.calls
    ]
