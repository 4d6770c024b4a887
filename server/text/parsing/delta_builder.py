"""Collects what a parser finds as deltas, without the white space that only separates one part from the next."""

import hashlib
import json
import re
from collections.abc import Container

from server.text.delta import CallDelta, Delta

_INPUT_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*'
)


class InputReader:
    """Takes a custom tool's input out of the JSON arguments that hold it, as they come.

    A grammar has seen to it that the arguments are an object of one string.
    """

    def __init__(self) -> None:
        self._held = ""
        self._begun = False

    def push(self, text: str) -> str:
        """The characters of the input that this piece of JSON completes."""
        self._held += text
        if not self._begun:
            opening = _INPUT_OPENING.match(self._held)
            if not opening:
                return ""
            self._held = self._held[opening.end() :]
            self._begun = True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole, "the pattern matches the empty text"
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


class _Trimmed:
    """Holds white space back until something follows it."""

    def __init__(self) -> None:
        self.held: list[str] = []
        self._begun = False

    def push(self, text: str, trim_start: bool) -> str:
        core = text.rstrip()
        if not core:
            self.held.append(text)
            return ""
        ready = "".join(self.held) + core
        self.held = [text[len(core) :]]
        if trim_start and not self._begun:
            ready = ready.lstrip()
        self._begun = True
        return ready


class DeltaBuilder:
    """Takes one choice's reasoning, text and calls from a parser, and makes deltas that keep their order."""

    def __init__(self, index: int, custom_tools: Container[str] = (), reply_id: str = "") -> None:
        """The calls' ids follow from `reply_id`, so the same tokens give the same deltas in any process."""
        self.calls = 0  # begun so far
        self.in_call = False
        self.thinking = False
        self._index = index
        self._reply_id = reply_id
        self._custom_tools = custom_tools
        self._input: InputReader | None = None
        self._deltas: list[Delta] = []
        self._thought = False
        self._has_arguments = False
        self._reasoning = _Trimmed()
        self._text = _Trimmed()

    def begin_thinking(self) -> None:
        self.thinking = True
        self._thought = True

    def reasoning(self, text: str) -> None:
        if text := self._reasoning.push(text, trim_start=True):
            delta = self._last()
            if delta.text or delta.calls:
                delta = self._next()
            delta.reasoning += text

    def text(self, text: str) -> None:
        if text := self._text.push(text, trim_start=self._thought or self.calls > 0):
            delta = self._last()
            if delta.calls:
                delta = self._next()
            delta.text += text

    def begin_call(self, name: str) -> None:
        self.end_call()
        self._input = InputReader() if name in self._custom_tools else None
        digest = hashlib.sha256(f"{self._reply_id}/{self._index}/{self.calls}".encode()).hexdigest()
        call_id = f"call_{digest[:24]}"
        self._last().add_call(CallDelta(self.calls, arguments="", id=call_id, name=name, custom=bool(self._input)))
        self.calls += 1
        self.in_call = True
        self._has_arguments = False

    def arguments(self, text: str) -> None:
        """Adds a piece of JSON to the arguments of the latest call."""
        self._has_arguments = True
        if self._input:
            text = self._input.push(text)
            if not text:
                return
        self._last().add_call(CallDelta(self.calls - 1, text, custom=bool(self._input)))

    def end_call(self) -> None:
        if self.in_call and not self._has_arguments:
            self.arguments("{}")
        self.in_call = False

    def end(self) -> None:
        """Ends the reply, which keeps the white space at the end of its text unless it made calls."""
        if not self.calls and (held := "".join(self._text.held)):
            self._last().text += held

    def drain(self) -> list[Delta]:
        """What was found since the last time: at least one delta, which may be empty."""
        self._last()
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _last(self) -> Delta:
        return self._deltas[-1] if self._deltas else self._next()

    def _next(self) -> Delta:
        self._deltas.append(Delta(self._index, text="", tokens=[], logprobs=[], finish=None))
        return self._deltas[-1]
