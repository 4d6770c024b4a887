"""What is kept of a response for later requests: its items, each under an id that leads back to it."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from pydantic import Field

from server.api.fields import Fields
from server.errors import ApiError
from server.inference.response_store import ResponseStore, StoredResponse

Item = dict[str, Any]

_MOST_REFERRED_BYTES = 64 << 20  # a few bytes can name one large item many times


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Holds the response's id, so that a reference to the item needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def as_listed(items: list[Item], response_id: str) -> list[Item]:
    """In the full form that the protocol gives back, where a request may use shorthand."""
    listed, ids = [], set[str]()
    for index, item in enumerate(items):
        item = {"type": "message", "status": "completed"} | {
            key: each for key, each in item.items() if each is not None
        }
        if not isinstance(item.get("id"), str) or item["id"] in ids:
            item["id"] = item_id("item", response_id, index)
        if item["type"] == "message":
            parts = item.get("content", [])
            item["content"] = [
                _full_part(each, item["role"]) for each in (parts if isinstance(parts, list) else [parts])
            ]
        elif item["type"] == "reasoning":
            item.setdefault("summary", [])
        ids.add(item["id"])
        listed.append(item)
    return listed


def _full_part(part: str | Item, role: str) -> Item:
    part = {"text": part} if isinstance(part, str) else part
    if part.get("type") not in (None, "text", "input_text", "output_text") or "text" not in part:
        return part
    if role == "assistant":
        return {"annotations": [], "logprobs": []} | part | {"type": "output_text"}
    return part | {"type": "input_text"}


def items_of(stored: StoredResponse) -> list[Item]:
    return msgspec.json.decode(stored.history, type=list[Item])


def is_reference(item: Item) -> bool:
    """Whether an input item only names a stored one."""
    is_bare = item.get("type") in (None, "message") and bool(item.get("id")) and item.get("role") is None
    return is_bare or item.get("type") == "item_reference"


def resolved(items: list[Item], store: ResponseStore) -> list[Item]:
    """With the stored item in place of each reference."""
    known: dict[str, Item] = {}
    found, size = [], 0
    for item in items:
        if is_reference(item):
            if (wanted := str(item.get("id"))) not in known:
                stored = store.get(f"resp_{wanted.partition('_')[2].partition('_')[0]}", "input")
                known |= {each["id"]: each for each in items_of(stored)}
            if wanted not in known:
                raise ApiError(404, f"Item {wanted[:100]!r} was not found.", "input")
            if (size := size + len(msgspec.json.encode(item := known[wanted]))) > _MOST_REFERRED_BYTES:
                raise ApiError(400, f"The items that 'input' refers to exceed {_MOST_REFERRED_BYTES} bytes.", "input")
        found.append(item)
    return found


class ItemList(Struct, tag_field="object", tag="list"):
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool


class ItemPage(Fields):
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None

    def of(self, stored: StoredResponse) -> ItemList:
        items = items_of(stored)
        items = items[: len(items) - len(msgspec.json.decode(stored.response)["output"])]
        items = items if self.order == "asc" else items[::-1]
        if self.after is not None:
            if self.after not in (ids := [item["id"] for item in items]):
                raise ApiError(404, f"Item {self.after[:100]!r} was not found.", "after")
            items = items[ids.index(self.after) + 1 :]
        page = items[: self.limit]
        return ItemList(page, page[0]["id"] if page else "", page[-1]["id"] if page else "", len(items) > self.limit)
