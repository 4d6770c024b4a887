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
    """The id of a response's item. It holds the response's id, so that a reference needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_id_in(item_id: str) -> str:
    """The id of the response that an item's id leads back to."""
    after_prefix = item_id.partition("_")[2]
    return f"resp_{after_prefix.partition('_')[0]}"


def as_listed(items: list[Item], response_id: str) -> list[Item]:
    """The items in the full form that the protocol gives back, where a request may use shorthand."""
    listed = []
    ids: set[str] = set()
    for index, given in enumerate(items):
        without_nulls = {key: value for key, value in given.items() if value is not None}
        item = {"type": "message", "status": "completed"} | without_nulls
        if not isinstance(item.get("id"), str) or item["id"] in ids:
            item["id"] = item_id("item", response_id, index)
        if item["type"] == "message":
            content = item.get("content", [])
            parts = content if isinstance(content, list) else [content]
            item["content"] = [_full_part(part, item["role"]) for part in parts]
        elif item["type"] == "reasoning":
            item.setdefault("summary", [])
        ids.add(item["id"])
        listed.append(item)
    return listed


def _full_part(part: str | Item, role: str) -> Item:
    """A part of a message, with the type that its role gives to text."""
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
    """The items, with the stored one in place of each reference."""
    known: dict[str, Item] = {}
    found = []
    referred_bytes = 0
    for item in items:
        if not is_reference(item):
            found.append(item)
            continue
        wanted = str(item.get("id"))
        if wanted not in known:
            stored = store.get(_response_id_in(wanted), "input")
            known |= {each["id"]: each for each in items_of(stored)}
        if wanted not in known:
            raise ApiError(404, f"Item {wanted[:100]!r} was not found.", "input")
        referred_bytes += len(msgspec.json.encode(known[wanted]))
        if referred_bytes > _MOST_REFERRED_BYTES:
            raise ApiError(400, f"The items that 'input' refers to exceed {_MOST_REFERRED_BYTES} bytes.", "input")
        found.append(known[wanted])
    return found


class ItemList(Struct, tag_field="object", tag="list"):
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool


class ItemPage(Fields):
    """The query that chooses a page of a response's input items."""

    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None

    def of(self, stored: StoredResponse) -> ItemList:
        """That page of a stored response's items."""
        items = items_of(stored)
        output = msgspec.json.decode(stored.response)["output"]
        items = items[: len(items) - len(output)]
        if self.order == "desc":
            items.reverse()
        if self.after is not None:
            ids = [item["id"] for item in items]
            if self.after not in ids:
                raise ApiError(404, f"Item {self.after[:100]!r} was not found.", "after")
            items = items[ids.index(self.after) + 1 :]
        page = items[: self.limit]
        return ItemList(
            data=page,
            first_id=page[0]["id"] if page else "",
            last_id=page[-1]["id"] if page else "",
            has_more=len(items) > self.limit,
        )
