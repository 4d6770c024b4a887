"""API keys and their labels. A key holds no space, so `NAME: KEY` can never be mistaken for one."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_KEY = re.compile(r"[!-~]+")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")


@dataclass(frozen=True)
class ApiKey:
    # Without a name it is only a position, since anything derived from the key would let a reader of the logs test
    # guesses at it.
    label: str
    secret: str = field(repr=False)

    @property
    def owner(self) -> str:
        """What its stored data goes by, which neither a new name nor a new place in the list changes."""
        return hashlib.sha256(b"octavo owner:" + self.secret.encode()).hexdigest()


def checked(entries: Sequence[str]) -> tuple[str, ...]:
    """Each key once, at its first place, and with the name that any of its entries has. No error quotes an entry."""
    names: dict[str, str] = {}
    for number, (name, key) in enumerate(map(_split, entries), 1):
        if not _KEY.fullmatch(key):
            raise ValueError(f"key {number} holds a space or a character that is not printable ASCII")
        if key[0] in "'\"" or key[-1] in "'\"":  # docker's --env-file keeps them
            raise ValueError(f"key {number} starts or ends with a quote")
        if name and not _NAME.fullmatch(name):
            raise ValueError(f"the name of key {number} is not up to 64 letters, digits and any of _.@-")
        if name and names.get(key, name) not in ("", name):
            raise ValueError(f"key {number} already has another name")
        names[key] = name or names.get(key, "")
    unique = tuple(f"{name}: {key}" if name else key for key, name in names.items())
    labels = [key.label for key in labelled(unique)]
    if twice := next((number for number, label in enumerate(labels, 1) if label in labels[: number - 1]), None):
        raise ValueError(f"keys {labels.index(labels[twice - 1]) + 1} and {twice} have the same name")
    return unique


def labelled(entries: Sequence[str]) -> list[ApiKey]:
    return [ApiKey(name or f"key-{number}", key) for number, (name, key) in enumerate(map(_split, entries), 1)]


def _split(entry: str) -> tuple[str, str]:
    name, _, key = entry.partition(": ")
    return (name, key.lstrip(" ")) if name and key else ("", entry)
