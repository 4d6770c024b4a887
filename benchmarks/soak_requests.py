"""What the soak run's clients send, and what they make of a reply."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"type": "integer", "minimum": 1}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
_TOOL = {"type": "function", "function": {"name": "weather", "parameters": _PLACE, "strict": True}}
_FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "frequency_penalty": 0.8, "repetition_penalty": 1.2},
    {"n": 2, "stop": ["."]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": _PLACE}}},
    {"tools": [_TOOL], "tool_choice": "required"},
    {"min_tokens": 12, "presence_penalty": 1.0},
]
CHAT = "/v1/chat/completions"
BAD = [  # each with the status that it must get
    (CHAT, b'{"messages": [', 400),
    (CHAT, b'{"messages": [{"role": "user", "content": "hi"}], "temperature": -1}', 400),
    (CHAT, b'{"messages": [{"role": "user", "content": "hi"}], "model": "another"}', 404),
    (CHAT, b'{"messages": ' + b"[" * 500 + b"]" * 500 + b"}", 400),
    ("/v1/completions", b'{"prompt": [99999999]}', 400),
    ("/v1/completions", b'{"prompt": "' + b"word " * 100_000 + b'"}', 400),
    ("/v1/completions", b'{"prompt": "a", "structured_outputs": {"regex": "("}}', 400),
]


def good_requests(count: int, rng: random.Random) -> list[dict[str, Any]]:
    """Makes chats with each kind of state that a restart has to carry over. Half share a system prompt."""
    words = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").split()
    bodies = []
    for place in range(count):
        start = rng.randrange(len(words) - 40)
        messages = []
        if rng.randrange(2):
            messages.append({"role": "system", "content": " ".join(words[:50])})
        messages.append({"role": "user", "content": " ".join(words[start : start + rng.randint(3, 40)])})
        body = {"messages": messages, "max_tokens": rng.randint(16, 56), "temperature": 0.9, "seed": place}
        bodies.append(body | _FEATURES[place % len(_FEATURES)])
    return bodies


@dataclass(frozen=True)
class Answer:
    """All of a reply that must not depend on the load."""

    choices: dict[int, str]
    completion_tokens: int

    @classmethod
    def of(cls, text: str) -> "Answer":
        """Reads a whole reply or a stream. Raises ValueError for an error, or a stream that was cut short."""
        chunks = [text] if text.startswith("{") else _stream_events(text)
        choices = defaultdict[int, str](str)
        tokens = 0
        for chunk in map(json.loads, chunks):
            if "error" in chunk:
                raise ValueError(chunk["error"]["message"])
            tokens += (chunk.get("usage") or {}).get("completion_tokens", 0)
            for choice in chunk["choices"]:
                said = choice.get("delta") or choice.get("message") or {}
                calls = [call["function"] for call in said.get("tool_calls") or []]
                pieces = [said.get("content"), *(f.get(part) for f in calls for part in ("name", "arguments"))]
                choices[choice["index"]] += "".join(filter(None, [*pieces, choice.get("finish_reason")]))
        return cls(dict(choices), tokens)


def _stream_events(text: str) -> list[str]:
    """The data of a stream's events, without its [DONE]. Raises ValueError unless it ends in that or in an error."""
    events = [event.removeprefix("data: ") for event in text.split("\n\n") if event.startswith("data: ")]
    if events and events[-1] == "[DONE]":
        return events[:-1]
    if events and events[-1].startswith('{"error"'):
        return events
    raise ValueError("the stream was cut short")
