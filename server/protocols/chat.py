"""OpenAI's chat completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from server.errors import ApiError, unsupported
from server.generation import Generation
from server.protocols.openai import (
    MAX_TOP_LOGPROBS,
    CompletionWriter,
    GenerationBody,
    StreamOptions,
    finite,
    token_label,
)
from server.request import Conversation, Delta, GenerationRequest, Message
from server.sampling_fields import Fields


class ContentPart(Fields):
    type: str = Field("text", max_length=100)
    text: str | None = None
    refusal: str | None = None


_Parts = Annotated[list[ContentPart], Field(fail_fast=True)]


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or an array of content parts")
    return [{"text": content}] if isinstance(content, str) else content


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Parts | None, BeforeValidator(_as_parts, json_schema_input_type=str | _Parts | None)] = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Any = Field(None, description="Not supported.")
    function_call: Any = Field(None, description="Not supported.")
    audio: Any = Field(None, description="Not supported.")

    def to_message(self, param: str) -> Message:
        for name in ("tool_calls", "function_call", "audio"):
            if getattr(self, name):
                raise unsupported(f"{param}.{name}")
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"'{param}.content' is required.", f"{param}.content")
        texts = []
        for position, part in enumerate(self.content or []):
            where = f"{param}.content[{position}]"
            if part.type not in ("text", "input_text", "output_text", "refusal"):
                raise unsupported(where, f"Content of type {part.type!r}")
            text = part.refusal if part.type == "refusal" else part.text
            if text is None:
                raise ApiError(400, f"{where!r} holds no text.", where)
            texts.append(text)
        return Message("system" if self.role == "developer" else self.role, "\n".join(texts), self.name or "")


class ChatBody(GenerationBody):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.unsupported_fields | {
        "tools": (),
        "tool_choice": ("none", "auto"),
        "functions": (),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "reasoning_effort": ("none",),
        "chat_template": (),
        "chat_template_kwargs": (),
        "documents": (),
        "echo": (),
    }

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1, description="Clamped to the room that the prompt leaves.")
    max_completion_tokens: int | None = Field(None, ge=1, description="Takes priority over max_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(False, description="Goes on with the last message instead of answering it.")

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        messages = [message.to_message(f"messages[{position}]") for position, message in enumerate(self.messages)]
        continuing = self.continue_final_message
        return self._request(
            prompts=[Conversation(messages, self.add_generation_prompt and not continuing, continuing)],
            prompt_param="messages",
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class ChatWriter(CompletionWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, model: str, options: StreamOptions) -> None:
        super().__init__(generation, model, options)
        self._announced: set[int] = set()

    def _choice(self, choice: Delta) -> dict[str, Any]:
        return {
            "index": choice.index,
            "message": {"role": "assistant", "content": choice.text, "refusal": None},
            "logprobs": self._logprobs(choice),
            "finish_reason": choice.finish,
        }

    def events(self, delta: Delta) -> bytes:
        events = b""
        if delta.index not in self._announced:
            self._announced.add(delta.index)
            role = {"role": "assistant", "content": ""}
            events = self._chunk({"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None})
        if delta.text or delta.logprobs or delta.finish:
            choice = {
                "index": delta.index,
                "delta": {"content": delta.text},
                "logprobs": self._logprobs(delta),
                "finish_reason": delta.finish,
            }
            events += self._chunk(choice)
        return events

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if not delta.logprobs:
            return None
        content = [
            self._entry(token, logprob.value) | {"top_logprobs": [self._entry(*other) for other in logprob.top]}
            for token, logprob in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._generation.tokenizer.token_bytes(token)
        return {"token": token_label(data), "logprob": finite(logprob), "bytes": list(data)}
