"""What each way of writing tool calls provides."""

from abc import ABC, abstractmethod
from typing import Any

from server.text.conversation import Tool
from server.text.grammar_rules import Rules
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import Reading, Scanner

Call = tuple[str, dict[str, Any]]  # a name and its arguments


class ToolFormat(ABC):
    name: str
    opener: str  # without one, calls can only start a reply
    markers: tuple[str, ...]  # its tags, the opener among them

    @abstractmethod
    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        """Reads the calls that follow an opener, as far as they are well formed."""

    @abstractmethod
    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        """What follows a reply's first opener: one call of these tools, or with `many` one or more."""

    def history_id(self, call_id: str) -> str:
        return call_id


class WritableFormat(ToolFormat):
    """A format whose models' templates may leave it to us to write earlier calls."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str: ...
