"""The text by which Ray's router matches a request with earlier ones: a character for each turn.

A prompt's own text would not do. Whatever shared a system prompt would look like one conversation, keys and salts
would be mixed, and Ray would hold what users wrote.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import msgspec
from pydantic import BaseModel

from server.api.chat.body import ChatBody
from server.api.completions.body import CompletionBody
from server.api.messages.body import MessagesBody
from server.api.responses.body import ResponsesBody
from server.errors import ApiError
from server.inference.request import GenerationRequest, Prompt
from server.inference.response_store import ResponseStore
from server.text.conversation import Conversation

# A plain prompt has no turns, so it is cut into parts of this size.
_PART_CHARACTERS = 128
_PART_TOKENS = 32
_MOST_PARTS = 1024
# A million characters, none a surrogate. Two that meet by chance only put a new conversation beside another.
_FIRST_CHARACTER = 0x10000
_CHARACTERS = 0x100000


@dataclass(frozen=True)
class Affinity:
    """The argument by which the router chooses a replica."""

    prompt: str  # the name that the router looks for


def affinity_of(body: BaseModel, tenant: str, store: ResponseStore) -> Affinity | None:
    """A request's affinity. It is None if the request has no prompt, or the replica is going to refuse it."""
    try:
        if isinstance(body, ResponsesBody):
            return Affinity(_text(body.to_request(body.history(store)), tenant))
        if isinstance(body, ChatBody | CompletionBody | MessagesBody):
            return Affinity(_text(body.to_request(), tenant))
    except ApiError:
        pass
    return None


def _text(request: GenerationRequest, tenant: str) -> str:
    """A character for each part of the prompt, from a hash of all up to it."""
    chain = hashlib.sha256(msgspec.json.encode([tenant, request.cache_salt]))
    characters = []
    for part in islice(_parts(request.prompts[0]), _MOST_PARTS):
        chain.update(msgspec.json.encode(part))
        characters.append(chr(_FIRST_CHARACTER + int.from_bytes(chain.digest()[:4]) % _CHARACTERS))
    return "".join(characters)


def _parts(prompt: Prompt) -> Iterator[object]:
    """A prompt's parts, of which it has at least one. A conversation's first runs to its first user message."""
    if isinstance(prompt, Conversation):
        # Without ids and reasoning, which clients and templates drop between turns.
        turns = [(each.role, each.content, [call.name for call in each.tool_calls]) for each in prompt.messages]
        roles = [each.role for each in prompt.messages]
        opening = roles.index("user") + 1 if "user" in roles else len(turns)
        yield [tool.name for tool in prompt.tools], turns[:opening]
        yield from turns[opening:]
    else:
        size = _PART_CHARACTERS if isinstance(prompt, str) else _PART_TOKENS
        for start in range(0, max(1, len(prompt) - size + 1), size):
            yield prompt[start : start + size]
