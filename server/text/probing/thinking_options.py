"""Finds the variables by which a template is told whether to think, and how hard."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from server.text.conversation import Conversation, Message
from server.text.formats.conventions import HARMONY_EFFORTS, HARMONY_LAYOUT
from server.text.formats.layout import ReplyLayout
from server.text.probing.template_probe import QUESTION, Render

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")


@dataclass(frozen=True)
class ThinkingOptions:
    """What a template calls its switch for thinking, and which reasoning efforts it takes."""

    switch: str  # the template's name for enable_thinking
    efforts: tuple[str, ...]  # of the usual ones, those that it takes
    takes: Callable[[str], bool]  # any other word

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        """The template's variables: the caller's own, which take priority, and those that follow from the request."""
        given = conversation.template_kwargs
        if effort := conversation.reasoning_effort:
            given = {"reasoning_effort": self._nearest(effort), "enable_thinking": effort != "none"} | given
        if "enable_thinking" in given:
            given = {self.switch: given["enable_thinking"]} | given
        return given

    def _nearest(self, effort: str) -> str:
        """The nearest effort that the template takes, and of two that are equally near, the higher.

        A word that is unknown to us and to the template is "medium".
        """
        if not self.efforts or (effort not in _EFFORTS and self.takes(effort)):
            return effort
        effort = effort if effort in _EFFORTS else "medium"
        return min(reversed(self.efforts), key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))


def find_thinking_options(render: Render, layout: ReplyLayout) -> ThinkingOptions:
    def prompt(**variables: Any) -> str:
        return render(Conversation([Message("user", QUESTION)], template_kwargs=variables), False)

    def takes(effort: str) -> bool:
        if layout is HARMONY_LAYOUT:  # its template takes any word, but the model has learnt only these
            return effort in HARMONY_EFFORTS
        return bool(prompt(reasoning_effort=effort, enable_thinking=effort != "none"))

    heeded = (name for name in ("enable_thinking", "thinking") if prompt(**{name: True}) != prompt(**{name: False}))
    return ThinkingOptions(next(heeded, "enable_thinking"), tuple(filter(takes, _EFFORTS)), takes)
