"""API keys and their labels. A key holds no space, so `NAME: KEY` can never be mistaken for one."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_KEY = re.compile(r"[!-~]+")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")


@dataclass(frozen=True)
class ApiKey:
    """A key, and the label by which usage and logs know it."""

    # Without a name it is only a position, since anything derived from the key would let a reader of the logs test
    # guesses at it.
    label: str
    secret: str = field(repr=False)

    @property
    def owner(self) -> str:
        """The id under which this key's data is stored. Neither a new name nor a new place in the list changes it."""
        return hashlib.sha256(b"octavo owner:" + self.secret.encode()).hexdigest()


def checked(entries: Sequence[str]) -> tuple[str, ...]:
    """Validates entries of the form KEY or NAME: KEY, and drops repeated keys.

    A key stays at its first place, with the name that any of its entries has. No error quotes an entry.
    """
    names: dict[str, str] = {}
    for number, (name, key) in enumerate(map(_split, entries), 1):
        if not _KEY.fullmatch(key):
            raise ValueError(f"key {number} holds a space or a character that is not printable ASCII")
        if key[0] in "'\"" or key[-1] in "'\"":  # docker's --env-file keeps them
            raise ValueError(f"key {number} starts or ends with a quote")
        if name and not _NAME.fullmatch(name):
            raise ValueError(f"the name of key {number} is not up to 64 letters, digits and any of _.@-")
        earlier_name = names.get(key, "")
        if name and earlier_name and name != earlier_name:
            raise ValueError(f"key {number} already has another name")
        names[key] = name or earlier_name
    unique = tuple(f"{name}: {key}" if name else key for key, name in names.items())
    first_with_label: dict[str, int] = {}
    for number, each in enumerate(labelled(unique), 1):
        if each.label in first_with_label:
            raise ValueError(f"keys {first_with_label[each.label]} and {number} have the same name")
        first_with_label[each.label] = number
    return unique


def labelled(entries: Sequence[str]) -> list[ApiKey]:
    """Makes keys of checked entries. One without a name is labelled by its place, as in key-2."""
    return [ApiKey(name or f"key-{number}", key) for number, (name, key) in enumerate(map(_split, entries), 1)]


def _split(entry: str) -> tuple[str, str]:
    """Returns an entry's name, which may be empty, and its key."""
    name, _, key = entry.partition(": ")
    return (name, key.lstrip(" ")) if name and key else ("", entry)
