"""Checks `.env`, which other programs may share, for what dotenv would get wrong in silence.

dotenv skips a line that it cannot read, and expands an unset ${NAME} to nothing. Either could start a server without
its key. No message here quotes a line, since it may hold a key.
"""

import io
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from dotenv import dotenv_values

from config.errors import SettingError
from config.settings import PREFIX, SETTING_OF_VARIABLE, variable
from config.text_file import read_text

ENV_FILE = Path(".env")

_KEY = variable("api_key")
_KEY_FILE = variable("api_key_file")
_NAME = re.compile(rf"{PREFIX}[A-Z0-9_.-]*")
_BEFORE_NAME = re.compile(r"^\s*(?:export\s+)?(?:'(?=\w))?")  # dotenv takes a name in single quotes too
# Our prefix as the line's first or second word, as in `set OCTAVO_PORT=1`.
_MEANT_FOR_US = re.compile(rf"\W*(?:\w+[^\w=]+)?{PREFIX}", re.IGNORECASE)
# What `echo OCTAVO_API_KEY=... >> .env` makes of a file whose last line has no end.
_KEY_IN_A_VALUE = re.compile(rf"=\S*(?:{_KEY}|{_KEY_FILE})=", re.IGNORECASE)
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_LABEL = re.compile(r"\0\d+\0")
_REFERENCE = re.compile(r"\$\{[^}]*\}")

logging.getLogger("dotenv").setLevel(logging.ERROR)  # we report the lines that it skips, in the log's own format


@dataclass(frozen=True)
class EnvFile:
    """What `.env` says as it is written, before any ${NAME} is expanded."""

    variables: dict[str, str] = field(default_factory=dict)  # only Octavo's, by their names in capitals
    line_numbers: dict[str, int] = field(default_factory=dict)  # of those variables
    skipped_lines: list[int] = field(default_factory=list)  # other programs' lines that cannot be read

    def with_safe_keys(self, expanded: dict[str, str]) -> dict[str, str]:
        """Corrects the settings that dotenv has expanded: a key stays as written, and a key file may not vanish."""
        if self.variables.get(_KEY_FILE, "").strip() and not expanded.get("api_key_file", "").strip():
            raise SettingError(
                f"{_KEY_FILE} on {_place(self.line_numbers[_KEY_FILE])} uses a ${{...}} that is not set."
            )
        if _KEY in self.variables:
            return expanded | {"api_key": self.variables[_KEY]}
        return expanded


def check_env_file() -> EnvFile:
    """Reads `.env` if there is one. Raises SettingError if a line that is meant for Octavo would not take effect."""
    if not os.path.exists(ENV_FILE) or ENV_FILE.is_dir():  # a virtual environment is often named .env
        return EnvFile()
    try:
        text = read_text(ENV_FILE)
    except ValueError as error:
        raise SettingError(f"Cannot read {ENV_FILE}: {error}.") from None

    lines = dict(enumerate(text.split("\n"), 1))
    statements = _statements(lines)
    variables: dict[str, str] = {}
    line_numbers: dict[str, int] = {}
    skipped: list[int] = []
    for number, line in lines.items():
        if _is_blank_or_comment(line):
            continue
        if _KEY_IN_A_VALUE.search(line):
            raise SettingError(f"Cannot read {_place(number)}. Give {_KEY} a line of its own.")
        statement = statements.get(number)
        if _MEANT_FOR_US.match(line):
            if statement is None or not statement.is_octavos:
                raise _unreadable(number, line, skipped)
            if statement.name == _KEY:
                _refuse_reference_in_key(number, line, statement.value or "")
            variables[statement.name] = _LABEL.sub("", statement.value or "")
            line_numbers[statement.name] = number
        elif statement is None and not any(each.continues_on(number) for each in statements.values()):
            skipped.append(number)
    return EnvFile(variables, line_numbers, skipped)


@dataclass(frozen=True)
class _Statement:
    """A NAME=value that dotenv has read. A quoted value may span lines, and then holds their labels."""

    name: str  # in capitals
    value: str | None  # None without an equals sign

    @property
    def is_octavos(self) -> bool:
        """Whether it is a well-formed OCTAVO_* variable. Only a setting's own name may stand alone, to mean unset."""
        if self.value is None:
            return self.name in SETTING_OF_VARIABLE
        return _NAME.fullmatch(self.name) is not None

    def continues_on(self, line_number: int) -> bool:
        return _label(line_number) in (self.value or "")


def _statements(lines: dict[int, str]) -> dict[int, _Statement]:
    """The statements that dotenv can read, by the line on which each starts.

    dotenv gives no line numbers, so it is handed a copy in which every name is labelled with its line.
    """
    labelled = [_BEFORE_NAME.sub(rf"\g<0>{_label(number)}", line) for number, line in lines.items()]
    statements = {}
    for labelled_name, value in dotenv_values(stream=io.StringIO("\n".join(labelled)), interpolate=False).items():
        _, number, name = labelled_name.split("\0", 2)
        statements[int(number)] = _Statement(name.upper(), value)
    return statements


def _label(line_number: int) -> str:
    return f"\0{line_number}\0"  # `read_text` lets no zero through, so a file cannot hold a label of its own


def _is_blank_or_comment(line: str) -> bool:
    return line.replace("\ufeff", "").strip()[:1] in ("", "#")


def _place(line_number: int) -> str:
    return f"line {line_number} of {ENV_FILE}"


def _unreadable(number: int, line: str, skipped: list[int]) -> SettingError:
    if "\ufeff" in line:
        advice = "It holds an invisible byte-order mark, as where two files were joined. Type the line again."
    else:
        advice = "Write it as NAME=value, with any quotes closed, in the lines above it too."
    if skipped:
        advice += f" The nearest line above that cannot be read is {_place(skipped[-1])}."
    return SettingError(f"Cannot read {_place(number)}. {advice}")


def _refuse_reference_in_key(number: int, line: str, key: str) -> None:
    """Raises SettingError for a ${NAME} in a key. Expanded or not, it could leave a key that is easy to guess."""
    if _REFERENCE.search(key) and not _SINGLE_QUOTED.match(line):
        raise SettingError(
            f"{_KEY} on {_place(number)} holds ${{...}}, which is not expanded in a key. "
            "Write the key itself, in single quotes if that is part of it."
        )
