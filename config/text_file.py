"""Reads a small text file of the operator's, such as `.env` or a key file."""

from pathlib import Path

ENCODING = "utf-8-sig"  # UTF-8, with or without a BOM
_MOST_BYTES = 1 << 22


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8 file. Raises a ValueError that gives the cause, and never quotes the content."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES} bytes")
        text = path.read_text(encoding=ENCODING)
    except OSError as error:
        raise ValueError((error.strerror or str(error)).lower()) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:  # UTF-16 without a BOM passes for UTF-8, and its lines would be lost without a word
        raise ValueError("it holds zero bytes, as UTF-16 does; save the file as UTF-8")
    return text
