"""The text by which Ray's router matches a request with earlier ones: a character for each turn.

A prompt's own text would not do. Whatever shared a system prompt would look like one conversation, keys and salts
would be mixed, and Ray would hold what users wrote.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from server.api.chat.body import ChatBody
from server.api.completions.body import CompletionBody
from server.api.messages.body import MessagesBody
from server.api.responses.body import ResponsesBody
from server.errors import ApiError
from server.http.body import parse_body
from server.inference.request import GenerationRequest, Prompt
from server.inference.response_store import ResponseStore
from server.text.conversation import Conversation

BODIES: dict[str, type[ChatBody | CompletionBody | MessagesBody | ResponsesBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}
_CHUNK_CHARACTERS, _CHUNK_TOKENS = 128, 32  # a plain prompt has no turns
_MOST_PARTS = 1024
# A million characters, none a surrogate. Two that meet by chance only put a new conversation beside another.
_FIRST_CHARACTER, _CHARACTERS = 0x10000, 0x100000


@dataclass(frozen=True)
class Affinity:
    prompt: str  # the name that the router looks for


def affinity_of(path: str, data: bytes, tenant: str, max_depth: int, store: ResponseStore) -> Affinity | None:
    """None for a request that the replica is going to refuse."""
    try:
        body = parse_body(data, BODIES[path], max_depth)
        request = body.to_request(body.history(store)) if isinstance(body, ResponsesBody) else body.to_request()
    except ApiError:
        return None
    return Affinity(_text(request, tenant))


def _text(request: GenerationRequest, tenant: str) -> str:
    chain, characters = hashlib.sha256(msgspec.json.encode([tenant, request.cache_salt])), []
    for _, part in zip(range(_MOST_PARTS), _parts(request.prompts[0]), strict=False):
        chain.update(msgspec.json.encode(part))
        characters.append(chr(_FIRST_CHARACTER + int.from_bytes(chain.digest()[:4]) % _CHARACTERS))
    return "".join(characters)


def _parts(prompt: Prompt) -> Iterator[object]:
    """At least one. A conversation's first runs to the end of its first user message."""
    if isinstance(prompt, Conversation):
        # Without ids and reasoning, which clients and templates drop between turns.
        turns = [(each.role, each.content, [call.name for call in each.tool_calls]) for each in prompt.messages]
        opening = next((place + 1 for place, turn in enumerate(turns) if turn[0] == "user"), len(turns))
        yield [tool.name for tool in prompt.tools], turns[:opening]
        yield from turns[opening:]
    else:
        size = _CHUNK_CHARACTERS if isinstance(prompt, str) else _CHUNK_TOKENS
        for start in range(0, max(1, len(prompt) - size + 1), size):
            yield prompt[start : start + size]
