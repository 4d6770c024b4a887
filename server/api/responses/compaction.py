"""Replaces a long history by the users' own words and the model's summary of the rest.

Clients keep the summary and send it back, so its format has a version. It is only encoded: the protocol calls the field
encrypted, but it holds nothing that its reader has not seen already.
"""

import base64
import contextlib
from typing import Any

from server.errors import ApiError

REQUEST = (
    "This conversation is about to be cut short, and will go on from your summary alone. Write that summary now: "
    "what was asked, what has been done and found, the names and values that still matter, and what is left to do. "
    "Call no tool."
)
LEAST_TOKENS = 4  # of a summary
MOST_TOKENS = 4096

_NAME = "octavo-summary"
_VERSION = "1"


def sealed(summary: str) -> str:
    """A summary as the `encrypted_content` that clients keep."""
    return f"{_NAME}:{_VERSION}:{base64.b64encode(summary.encode()).decode()}"


def opened(content: str, param: str) -> str | None:
    """The summary in an `encrypted_content`. None for another server's, which we cannot read."""
    name, _, rest = content.partition(":")
    if name != _NAME:
        return None
    version, _, encoded = rest.partition(":")
    if version == _VERSION:
        with contextlib.suppress(ValueError):
            return base64.b64decode(encoded, validate=True).decode()
    raise ApiError(400, f"{param!r} is damaged, or comes from a newer version of Octavo.", param)


def kept(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The items that a summary does not replace: what people said, and the tools that arrived late."""
    found = []
    for item in items:
        if item.get("type") in ("additional_tools", "tool_search_output"):
            found.append({"type": "additional_tools", "role": "developer", "tools": item.get("tools") or []})
        elif item.get("type") in (None, "message") and item.get("role") != "assistant":
            found.append(item)
    return found
