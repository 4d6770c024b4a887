"""Reads a small text file in whatever encoding an operator's editor or shell saved it."""

import json
from pathlib import Path

_MOST_BYTES = 1 << 22


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 become lone surrogates, harmless in a comment. A ValueError quotes no content."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError((error.strerror or str(error)).lower()) from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES} bytes")
    encoding = json.detect_encoding(data)  # by a BOM, or by where the zero bytes are
    narrow = encoding.startswith("utf-8")
    try:
        text = data.decode(encoding, "surrogateescape" if narrow else "strict")
    except UnicodeError:
        raise ValueError(f"it starts as {encoding.upper()} but does not go on so; save it as UTF-8") from None
    # One shell's `>>` on another's file: the added lines would be lost without a word.
    if "\0" in text or (not narrow and b"octavo_" in data.lower()):
        raise ValueError("it is not text in one encoding; save it as UTF-8")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
