"""Parsers for the settings that are more than a number or a choice.

Each takes an operator's text or a value that it has already parsed. The text of a ValueError, if it has any, is
shown beside what the setting accepts.
"""

import json
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ConfigDict, Field, create_model

from config.keys import checked
from config.sampling import OPTIONAL_RULES
from config.sizes import parse_size
from config.text_file import read_text

_SamplingDefaults = create_model(
    "SamplingDefaults",
    __config__=ConfigDict(extra="forbid", strict=True, allow_inf_nan=False),
    **OPTIONAL_RULES,
    max_new_tokens=(int | None, Field(None, ge=1)),
)
SAMPLING_KEYS = tuple(_SamplingDefaults.model_fields)
SPECULATIVE_MODES = ("auto", "mtp", "ngram", "off")  # any other value names a draft model
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?/?")
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_ADDRESS.pattern}")
_HIGHEST_PORT = 65535
_UNBOUNDED_IMAGES = 999  # vLLM's count for a medium that is not named
_TOKEN_COUNT = re.compile(r"(?P<number>[0-9]{1,18}(?:\.[0-9]{1,18})?)(?P<unit>[kKmM])")
_TOKEN_UNITS = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}
_USUAL_PORTS = {"http": 80, "https": 443}


def keys(value: str | Sequence[str]) -> tuple[str, ...]:
    """Parses a list of API keys, each alone or as NAME: KEY."""
    found = _items(value)
    if isinstance(value, str) and not found:
        raise ValueError("it holds no key")
    return checked(found)


def folder(value: object) -> object:
    """Makes a folder's path absolute."""
    return os.path.abspath(os.path.expanduser(value)) if isinstance(value, str) else value


def weight_cache(value: object) -> object:
    """Parses `auto` or `off`, in any letter case, or a folder's path."""
    return word(value) if word(value) in ("auto", "off") else folder(value)


def origins(value: str | Sequence[str]) -> tuple[str, ...]:
    """Parses a list of origins, and spells each as a browser does in its Origin header."""
    return tuple(dict.fromkeys(map(_origin, _items(value))))


def names(value: str | Sequence[str]) -> tuple[str, ...]:
    """Parses a list of names, and drops repeated ones."""
    return tuple(dict.fromkeys(_items(value)))


def hosts(value: str | Sequence[str]) -> tuple[str, ...]:
    """Parses a list of hosts, each with or without a port."""
    found = _items(value)
    for host in found:
        match = _ADDRESS.fullmatch(host.lower())
        if match is None or host.endswith("/") or int(match["port"] or 0) > _HIGHEST_PORT:
            raise ValueError(f"{host!r} is not host or host:port")
    return tuple(dict.fromkeys(host.lower().encode("idna").decode() for host in found))


def host_names(value: str | Sequence[str]) -> tuple[str, ...]:
    """Parses a list of host names, and spells each as a browser does in its Host header.

    The port is dropped, since it says nothing of who owns a name.
    """
    return tuple(dict.fromkeys(map(_host_name, _items(value))))


def _host_name(text: str) -> str:
    if text == "*":
        return text
    match = _ADDRESS.fullmatch(text.lower().removeprefix("*."))
    if match is None:
        raise ValueError(f"{text!r} is not a host's name")
    name = match["host"].removesuffix(".").encode("idna").decode()
    return f"*.{name}" if text.startswith("*.") else name


def adapters(value: str | Sequence[str]) -> tuple[str, ...]:
    """Parses a list of adapters, each as NAME=PATH."""
    found: dict[str, str] = {}
    for item in _items(value):
        name, _, path = (part.strip() for part in item.partition("="))
        if not (name and path):
            raise ValueError(f"{item!r} is not NAME=PATH")
        if found.setdefault(name, path) != path:
            raise ValueError(f"two are named {name!r}")
    return tuple(f"{name}={path}" for name, path in found.items())


def image_count(value: object) -> object:
    """Parses the most images in a request.

    vLLM gives a count for each medium, as JSON or as in image=4,video=0. One that it leaves out has no bound.
    """
    if isinstance(value, str) and "=" in value:
        pairs = [each.partition("=") for each in value.split(",")]
        value = {medium.strip(): count for medium, _, count in pairs}
    value = json_object(value)
    if isinstance(value, dict):
        value = value.get("image", _UNBOUNDED_IMAGES)
    return value.get("count", _UNBOUNDED_IMAGES) if isinstance(value, dict) else value


def _origin(text: str) -> str:
    if text == "*":
        return text
    match = _ORIGIN.fullmatch(text.lower())
    if match is None or int(match["port"] or 0) > _HIGHEST_PORT:
        raise ValueError(f"{text!r} is not scheme://host or scheme://host:port")
    scheme, host, port = match.group("scheme", "host", "port")
    suffix = f":{int(port)}" if port and int(port) != _USUAL_PORTS.get(scheme) else ""
    return f"{scheme}://{host.encode('idna').decode()}{suffix}"


def _items(value: str | Sequence[str]) -> list[str]:
    """Splits a list with commas or line ends between its items, or a JSON one, as vLLM takes."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            value = msgspec.json.decode(value, type=list[str])
        except msgspec.DecodeError:
            raise ValueError("it is in brackets, but is not a JSON list of strings") from None
    items = re.split("[,\n]", value) if isinstance(value, str) else value
    return [item.strip() for item in items if item.strip()]


def size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def token_count(value: object) -> object:
    """Parses a count such as 4k. As in vLLM, a small letter is decimal and a capital one binary."""
    if isinstance(value, str) and (match := _TOKEN_COUNT.fullmatch(value)):
        return int(Decimal(match["number"]) * _TOKEN_UNITS[match["unit"]])
    return value


def context_length(value: object) -> object:
    """Parses a count of tokens, or `auto` or vLLM's -1 for the model's own context."""
    return None if value in ("auto", "-1") else token_count(value)


def dtype(value: object) -> object:
    """Translates vLLM's other names for a dtype."""
    return {"half": "float16", "float": "float32"}.get(value, value) if isinstance(value, str) else value


def budget(value: object) -> object:
    """Parses a size, `auto` or `none`, in any letter case."""
    if isinstance(value, str) and value.lower() in ("auto", "none"):
        return value.lower()
    return size(value)


def word(value: object) -> object:
    """Lowers the case of a word."""
    return value.lower() if isinstance(value, str) else value


def counts(value: object) -> object:
    """Splits numbers that have commas between them, and perhaps brackets around."""
    return [item.strip() for item in value.strip("[]").split(",")] if isinstance(value, str) else value


def speculative(value: object) -> object:
    """Lowers the case of a mode, and leaves a draft model's name as it is."""
    return value.lower() if isinstance(value, str) and value.lower() in SPECULATIVE_MODES else value


def json_object(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None


def sampling_defaults(value: object) -> dict[str, Any]:
    """Parses a JSON object of sampling values, and keeps those that are set."""
    return dict(_SamplingDefaults.model_validate(json_object(value)).model_dump(exclude_none=True))


def template_text(value: object) -> object:
    """Reads a template that is given by its path, so that a wrong path never becomes every request's prompt."""
    if not isinstance(value, str):
        return value
    path = os.path.expanduser(value)
    is_path = os.path.exists(path)
    try:
        text = read_text(Path(path)) if is_path else value
    except ValueError as error:
        raise ValueError(f"the file cannot be read: {error}") from None
    if "{{" not in text and "{%" not in text:
        raise ValueError("the file holds no Jinja" if is_path else "there is no such file")
    return text
