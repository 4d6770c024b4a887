"""Reads and writes amounts of memory."""

import re
from decimal import Decimal

_PREFIXES = "kmgt"
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?|\.[0-9]+) *(?:b|([kmgt])(ib?|b)?)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Parses a size such as 2GiB into bytes, or raises ValueError.

    `GB` is decimal; `GiB`, Kubernetes' `Gi` and Docker's bare `g` are binary.
    """
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError("a comma is ambiguous" if "," in text else "")
    number, prefix, suffix = match.groups()
    if prefix is None:
        if "." in number:
            raise ValueError("a fraction needs a unit")
        return int(number)
    base = 1000 if suffix == "b" else 1024
    return int(Decimal(number) * base ** (_PREFIXES.index(prefix) + 1))


def format_size(size: int) -> str:
    """Writes a number of bytes for people to read, as in 1.5 GiB."""
    for power, unit in (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB"):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} B"
