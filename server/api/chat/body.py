"""The request of OpenAI's chat completions."""

from typing import Any, ClassVar

from pydantic import Field

from server.api.chat.conversation import ConversationFields
from server.api.generation_body import MAX_TOP_LOGPROBS, GenerationBody
from server.errors import ApiError
from server.inference.request import GenerationRequest


class ChatBody(GenerationBody, ConversationFields):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.unsupported_fields | {
        "functions": (),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "chat_template": (),
        "documents": (),
        "echo": (),
    }

    max_tokens: int | None = Field(None, ge=1, description="Clamped to the room that the prompt leaves.")
    max_completion_tokens: int | None = Field(None, ge=1, description="Takes priority over max_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        return self._request(
            prompts=[self.to_conversation()],
            prompt_param="messages",
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
