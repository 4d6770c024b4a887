"""Collects what a parser finds as deltas, without the white space that only separates one part from the next."""

import uuid
from collections.abc import Container

from server.text.delta import CallDelta, Delta
from server.text.parsing.custom_input import InputReader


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
        ready, self.held = "".join(self.held) + core, [text[len(core) :]]
        begun, self._begun = self._begun, True
        return ready.lstrip() if trim_start and not begun else ready


class DeltaBuilder:
    def __init__(self, index: int, custom_tools: Container[str] = ()) -> None:
        self.calls = 0
        self.in_call = False
        self.thinking = False
        self._index, self._custom_tools = index, custom_tools
        self._input: InputReader | None = None
        self._deltas: list[Delta] = []
        self._thought = False
        self._has_arguments = False
        self._reasoning, self._text = _Trimmed(), _Trimmed()

    def begin_thinking(self) -> None:
        self.thinking = self._thought = True

    def reasoning(self, text: str) -> None:
        if text := self._reasoning.push(text, trim_start=True):
            last = self._last()
            (self._next() if last.text or last.calls else last).reasoning += text

    def text(self, text: str) -> None:
        if text := self._text.push(text, trim_start=self._thought or self.calls > 0):
            last = self._last()
            (self._next() if last.calls else last).text += text

    def begin_call(self, name: str) -> None:
        self.end_call()
        self._input = InputReader() if name in self._custom_tools else None
        self._last().add_call(CallDelta(self.calls, "", f"call_{uuid.uuid4().hex[:24]}", name, bool(self._input)))
        self.calls += 1
        self.in_call, self._has_arguments = True, False

    def arguments(self, text: str) -> None:
        self._has_arguments = True
        if self._input and not (text := self._input.push(text)):
            return
        self._last().add_call(CallDelta(self.calls - 1, text, custom=bool(self._input)))

    def end_call(self) -> None:
        if self.in_call and not self._has_arguments:
            self.arguments("{}")
        self.in_call = False

    def end(self) -> None:
        if not self.calls and (held := "".join(self._text.held)):
            self._last().text += held

    def drain(self) -> list[Delta]:
        """What was found since the last time: at least one delta, which may be empty."""
        self._last()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _last(self) -> Delta:
        return self._deltas[-1] if self._deltas else self._next()

    def _next(self) -> Delta:
        self._deltas.append(Delta(self._index, "", [], [], None))
        return self._deltas[-1]
