"""Marks that stand for a caller's images inside a message's text.

Being text, a mark survives every way in which messages are joined and fitted to a template.
"""

import re
import secrets
from itertools import pairwise
from typing import Any

# No caller can spell it, and no template or escape changes letters and digits.
_STEM = f"image{secrets.token_hex(16)}n"
MARK = re.compile(rf"{_STEM}(\d+)e")


def mark(number: int) -> str:
    """The mark of the image at this place in `Conversation.images`."""
    return f"{_STEM}{number}e"


def joined(texts: list[str]) -> str:
    """Joins a message's parts as lines, except that images touch their neighbours, as they do in transformers."""
    pieces = texts[:1]
    for previous, text in pairwise(texts):
        if not (MARK.fullmatch(previous) or MARK.fullmatch(text)):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def as_parts(text: str) -> list[dict[str, Any]]:
    """Text with marks, as the list that a multimodal model's template takes as content."""
    parts = []
    for place, piece in enumerate(MARK.split(text)):  # text and images' numbers, in turn
        if place % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
