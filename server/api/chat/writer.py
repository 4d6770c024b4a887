"""Words the reply of OpenAI's chat completions."""

from typing import Any

from server.api.completion_writer import CompletionWriter, finite, token_label
from server.api.generation_body import StreamOptions
from server.inference.generation import Generation
from server.text.delta import CallDelta, Delta


def _call(part: CallDelta) -> dict[str, Any]:
    """The SDKs join what a stream repeats, so a call's id and name are sent only once."""
    if not part.id:
        return {"function": {"arguments": part.arguments}}
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}


class ChatWriter(CompletionWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, options: StreamOptions) -> None:
        super().__init__(generation, options)
        self._announced: set[int] = set()

    def _choice(self, choice: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message["reasoning"] = choice.reasoning
        if choice.calls:
            message |= {"content": choice.text or None, "tool_calls": [_call(call) for call in choice.calls]}
        return {
            "index": choice.index,
            "message": message,
            "logprobs": self._logprobs(choice),
            "finish_reason": choice.finish,
        }

    def _events(self, delta: Delta) -> bytes:
        events = b""
        if delta.index not in self._announced:
            self._announced.add(delta.index)
            role = {"role": "assistant", "content": ""}
            events = self._chunk({"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None})
        gained: dict[str, Any] = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            gained["reasoning"] = delta.reasoning
        if delta.calls:
            gained["tool_calls"] = [{"index": part.index} | _call(part) for part in delta.calls]
        if gained or delta.logprobs or delta.finish:
            choice = {
                "index": delta.index,
                "delta": gained or {"content": ""},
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
