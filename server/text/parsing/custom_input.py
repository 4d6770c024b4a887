"""Takes a custom tool's input out of the JSON arguments that hold it, as they come."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*'
)


class InputReader:
    """A grammar has seen to it that the arguments are an object of one string."""

    def __init__(self) -> None:
        self._held, self._begun = "", False

    def push(self, text: str) -> str:
        self._held += text
        if not self._begun and (opening := _OPENING.match(self._held)):
            self._held, self._begun = self._held[opening.end() :], True
        if not (self._begun and (whole := _WHOLE_CHARACTERS.match(self._held))):
            return ""
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
