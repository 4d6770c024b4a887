"""Reads the YAML file of `--config`, in which a value means just what it would after its flag.

YAML alone would read the key 01234567 as an octal number, the revision 3.10 as 3.1, and `off` as false.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import yaml

from config.errors import SettingError, first_line
from config.text_file import read_text

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ALWAYS_TEXT = ("name", "path", "model")  # members of an adapter or of a speculative-config


class _Unquoted(str):
    """A word that YAML would have made a number, a truth value or a date."""


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """A YAML loader that keeps every word as it is written."""


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: _Unquoted(node.value))


def read_config_file(path: str) -> dict[str, str | list[str]]:
    """Returns the word or the words for each flag, by its name without dashes. An object is given as JSON."""
    try:
        content = yaml.load(read_text(Path(path).expanduser()), _Loader) or {}
        if not isinstance(content, dict):
            raise ValueError("it must hold lines of a flag's name and its value")
        values = {str(name).replace("_", "-"): value for name, value in content.items()}
        if "api-key" in values and not values["api-key"]:  # as in `api-key: #1`, which must not leave a server open
            raise ValueError("api-key has no value. Put a key that starts with # in quotes, or remove the line")
        return {name: _words(value) for name, value in values.items() if value is not None}
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a key
        reason = f"it is not YAML, near line {error.problem_mark.line + 1}"
    except ValueError as error:
        reason = str(error)
    except (RecursionError, yaml.YAMLError) as error:
        reason = first_line(error)
    raise SettingError(f"Invalid --config {path!r}: {reason}.")


def _words(value: object) -> str | list[str]:
    return [_word(each) for each in value] if isinstance(value, list) else _word(value)


def _word(value: object) -> str:
    return json.dumps(_typed(value), default=str) if isinstance(value, dict | list) else str(value)


def _typed(value: object) -> Any:
    """Gives the words within an object their types: a truth value where YAML says so, and a number where JSON does."""
    if isinstance(value, dict):
        return {name: each if name in _ALWAYS_TEXT else _typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_typed(each) for each in value]
    if isinstance(value, _Unquoted):
        if value.lower() in _TRUTHS:
            return _TRUTHS[value.lower()]
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value
