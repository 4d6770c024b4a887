"""Stands for a caller's image inside a message's text, through every way in which messages are joined and fitted."""

import re
import secrets
from itertools import pairwise
from typing import Any

# No caller can spell it, and no template or escape changes letters and digits.
_STEM = f"image{secrets.token_hex(16)}n"
MARK = re.compile(rf"{_STEM}(\d+)e")


def mark(number: int) -> str:
    """For the image at this place in `Conversation.images`."""
    return f"{_STEM}{number}e"


def joined(texts: list[str]) -> str:
    """Lines, but for images, which touch their neighbours as they do in transformers."""
    touching = (MARK.fullmatch(one) or MARK.fullmatch(other) for one, other in pairwise(texts))
    return "".join(texts[:1]) + "".join(
        "\n" * (not touches) + text for touches, text in zip(touching, texts[1:], strict=True)
    )


def as_parts(text: str) -> list[dict[str, Any]]:
    """The list that a multimodal model's template takes as content."""
    pieces = enumerate(MARK.split(text))
    parts = [{"type": "image"} if place % 2 else {"type": "text", "text": each} for place, each in pieces if each]
    return parts or [{"type": "text", "text": ""}]
