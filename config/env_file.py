"""Reads Octavo's variables from `.env`, which other programs may share. No message quotes a line: it may hold a key."""

import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from config.errors import SettingError
from config.settings import PREFIX, Settings, variable
from config.text_file import read_text

_OURS = re.compile(rf"(?<![a-z0-9_]){PREFIX}", re.IGNORECASE)
_STARTS_OURS = re.compile(rf"""^\W*(?:\w+\W+)?{PREFIX}""", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r"[A-Z0-9_.-]+")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class EnvFile:
    variables: dict[str, str] = field(default_factory=dict)  # only Octavo's, by their names in capitals
    skipped_lines: list[int] = field(default_factory=list)  # not Octavo's, and not understood


def read_env_file(path: Path) -> EnvFile:
    found = EnvFile()
    if not os.path.exists(path) or path.is_dir():  # a virtual environment is often named .env
        return found
    try:
        text = read_text(path)
    except ValueError as error:
        raise SettingError(f"Cannot read {path}: {error}.") from None
    known = {variable(name) for name in Settings.model_fields}
    earlier = dict(os.environ)
    for key, value, (source, first), faulty in parse_stream(io.StringIO(text)):
        line = first + source[: len(source) - len(source.lstrip())].count("\n")
        place = f"line {line} of {path}"
        name = (key or "").upper().removeprefix("$ENV:").strip('"')
        well_formed = _NAME.fullmatch(name) and (value is not None or name in known)
        if _STARTS_OURS.search(source) if faulty else _OURS.search(name) and not well_formed:
            raise SettingError(f"Cannot read {place}. Write it as NAME=value, with any quotes closed.")
        if faulty:
            found.skipped_lines.append(line)
        if key is None:
            continue
        earlier[key] = value = _expand(name, value or "", source, earlier, place)
        if name.startswith(PREFIX):
            if _NOT_UTF8.search(value):
                raise SettingError(f"Cannot read {place}: the value of {name} is not UTF-8. Save the file as UTF-8.")
            found.variables[name] = value
    return found


def _expand(name: str, value: str, source: str, earlier: dict[str, str], place: str) -> str:
    """Replaces ${NAME}, except where a silent change could open the server or leave it with a guessable key."""
    atoms = list(parse_variables(value))
    named = [atom for atom in atoms if isinstance(atom, Variable)]
    if name == variable("api_key"):
        if named and not _SINGLE_QUOTED.match(source):
            raise SettingError(
                f"{name} on {place} holds ${{...}}, which is not expanded in a key. "
                "Write the key itself, in single quotes if that is part of it."
            )
        return value
    if name == variable("api_key_file"):
        for atom in named:
            if not atom.resolve(earlier):
                raise SettingError(f"{name} on {place} uses ${{{atom.name}}}, which is not set.")
    return "".join(atom.resolve(earlier) for atom in atoms)
