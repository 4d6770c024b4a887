"""Reads one choice's text: first its thinking, then text and tool calls in any order."""

from dataclasses import dataclass
from typing import Protocol

from server.parsing.parts import Parts
from server.parsing.scanner import ANYTHING, SPACE, Reading, Scanner
from server.parsing.thinking import Thinking
from server.request import Tool
from server.tools.format import ToolFormat


class Parser(Protocol):
    def push(self, text: str) -> None: ...

    def end(self, cut: bool) -> None:
        """`cut` says that the model had more to write."""


class Syntax(Protocol):
    """What the replies to one prompt may hold."""

    @property
    def markers(self) -> str:
        """A special token that is spelled in here has to reach the parser."""

    def parser(self, parts: Parts) -> Parser: ...


@dataclass(frozen=True)
class TagSyntax:
    thinking: Thinking | None
    format: ToolFormat | None  # None where no call is allowed
    tools: dict[str, Tool]
    calls_lead: bool = False  # a reply that starts as text holds no call, whatever it spells

    @property
    def markers(self) -> str:
        tags = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return " ".join(tags + (self.format.markers if self.format else ()))

    def parser(self, parts: Parts) -> Parser:
        return _TagParser(self, parts)


class _TagParser:
    def __init__(self, syntax: TagSyntax, parts: Parts) -> None:
        self._syntax = syntax
        self._parts = parts
        self._scanner = Scanner()
        self._cut = False
        self._reading = self._read()
        next(self._reading)

    def push(self, text: str) -> None:
        self._scanner.feed(text)
        next(self._reading)

    def end(self, cut: bool) -> None:
        self._scanner.ended, self._cut = True, cut
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        scanner, parts, thinking = self._scanner, self._parts, self._syntax.thinking
        if thinking:
            if not thinking.opened:
                yield from scanner.span(SPACE, parts.text)
            if thinking.opened or (yield from scanner.take(thinking.opener)):
                parts.begin_thinking()
                yield from scanner.accept(thinking.opener)  # some models write it again
                yield from scanner.take((yield from scanner.until((thinking.closer,), parts.reasoning)))
                parts.thinking = False
        if format := self._syntax.format:
            if self._syntax.calls_lead or not format.opener:
                while (yield from self._read_calls(format)):
                    pass
            else:
                while (yield from scanner.until((format.opener,), parts.text)):
                    yield from self._read_calls(format)
        yield from scanner.span(ANYTHING, parts.text)

    def _read_calls(self, format: ToolFormat) -> Reading[bool]:
        """What turns out to name no tool is given back as text, unless it is a call that was cut before its name."""
        scanner, parts, before = self._scanner, self._parts, self._parts.calls
        tape = scanner.tape = []
        opened = yield from scanner.accept(format.opener)
        if opened:
            yield from format.read(scanner, parts, self._syntax.tools)
        scanner.tape = None
        if not self._cut:
            parts.end_call()
        if parts.calls == before and not (self._cut and opened and format.opener):
            parts.text("".join(tape))
        return parts.calls > before
