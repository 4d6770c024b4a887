"""Finds the variables by which a template is told whether to think, and how hard."""

from dataclasses import dataclass
from typing import Any

from server.text.conversation import Conversation, Message
from server.text.formats.conventions import HARMONY_EFFORTS, HARMONY_LAYOUT
from server.text.formats.layout import Layout
from server.text.probing.turns import QUESTION, Render

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ThinkingOptions:
    switch: str  # the template's name for enable_thinking
    efforts: tuple[str, ...]  # those that it takes

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        """The caller's own, which take priority, and those that follow from them and from the effort."""
        given = conversation.template_kwargs
        if effort := conversation.reasoning_effort:
            given = {"reasoning_effort": self._nearest(effort), "enable_thinking": effort != "none"} | given
        return {self.switch: given["enable_thinking"]} | given if "enable_thinking" in given else given

    def _nearest(self, effort: str) -> str:
        """Of two that are equally near, the higher."""
        if effort not in _EFFORTS or not self.efforts:
            return effort
        return min(reversed(self.efforts), key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))


def find_thinking_options(render: Render, layout: Layout) -> ThinkingOptions:
    def prompt(**variables: Any) -> str:
        return render(Conversation([Message("user", QUESTION)], template_kwargs=variables), False)

    heeded = (name for name in ("enable_thinking", "thinking") if prompt(**{name: True}) != prompt(**{name: False}))
    efforts = tuple(each for each in _EFFORTS if prompt(reasoning_effort=each, enable_thinking=each != "none"))
    return ThinkingOptions(next(heeded, "enable_thinking"), HARMONY_EFFORTS if layout is HARMONY_LAYOUT else efforts)
