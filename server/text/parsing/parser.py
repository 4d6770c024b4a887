"""Reads one choice's text: first its thinking, then text and tool calls in any order."""

from dataclasses import dataclass
from typing import Protocol

from server.text.conversation import Tool
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import ANYTHING, SPACE, Reading, Scanner
from server.text.parsing.thinking import Thinking
from server.text.parsing.tool_format import ToolFormat


class Parser(Protocol):
    def push(self, text: str) -> None: ...

    def end(self, cut: bool) -> None:
        """`cut` says that the model had more to write."""


class Syntax(Protocol):
    """What the replies to one prompt may hold."""

    @property
    def markers(self) -> str:
        """A special token that is spelled in here has to reach the parser."""

    def parser(self, builder: DeltaBuilder) -> Parser: ...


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

    def parser(self, builder: DeltaBuilder) -> Parser:
        return _TagParser(self, builder)


class _TagParser:
    def __init__(self, syntax: TagSyntax, builder: DeltaBuilder) -> None:
        self._syntax = syntax
        self._builder = builder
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
        scanner, builder, thinking = self._scanner, self._builder, self._syntax.thinking
        if thinking:
            if not thinking.opened:
                yield from scanner.span(SPACE, builder.text)
            if thinking.opened or (yield from scanner.take(thinking.opener)):
                builder.begin_thinking()
                yield from scanner.accept(thinking.opener)  # some models write it again
                yield from scanner.take((yield from scanner.until((thinking.closer,), builder.reasoning)))
                builder.thinking = False
        if format := self._syntax.format:
            if self._syntax.calls_lead or not format.opener:
                while (yield from self._read_calls(format)):
                    pass
            else:
                while (yield from scanner.until((format.opener,), builder.text)):
                    yield from self._read_calls(format)
        yield from scanner.span(ANYTHING, builder.text)

    def _read_calls(self, format: ToolFormat) -> Reading[bool]:
        """What turns out to name no tool is given back as text, unless it is a call that was cut before its name."""
        scanner, builder, before = self._scanner, self._builder, self._builder.calls
        tape = scanner.tape = []
        opened = yield from scanner.accept(format.opener)
        if opened:
            yield from format.read(scanner, builder, self._syntax.tools)
        scanner.tape = None
        if not self._cut:
            builder.end_call()
        if builder.calls == before and not (self._cut and opened and format.opener):
            builder.text("".join(tape))
        return builder.calls > before
