"""Renders one made-up exchange at a time, and gives what a template writes after the user's question."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from server.text.conversation import Conversation, Message, Tool, ToolCall
from server.text.formats.arguments import dump
from server.text.formats.pattern import INDEX, NAME, fill

QUESTION = "probe-question"
THOUGHT = "probe-thought"
ANSWER = "probe-answer"
RESULT = "probe-result"
KEYS = ("probe_a", "probe_b")  # in order, since some templates sort them
_PROPERTIES = {key: {"type": "integer", "description": "k"} for key in KEYS}
TOOL = Tool("probe_tool", "probe-description", {"type": "object", "properties": _PROPERTIES, "required": [KEYS[0]]})

Render = Callable[[Conversation, bool], str]  # takes `arguments_as_text`, and gives no text where the template refuses


@dataclass(frozen=True)
class TemplateProbe:
    """Asks a template how it writes the turns that follow a question."""

    render: Render
    ends: Collection[str]  # the spellings of the tokens that end a reply
    tools: tuple[Tool, ...] = ()
    arguments_as_text: bool = False
    id_pattern: str = f"probe000{INDEX}"

    def prompt(self, add_generation_prompt: bool = True) -> str:
        """What follows the question when nothing else does."""
        return self._after_question([], add_generation_prompt)

    def reply(self, *arguments: dict[str, Any], text: str = "", thought: str = "") -> str:
        """An assistant's message, with a call for each of the arguments."""
        message = Message("assistant", text, reasoning=thought, tool_calls=self._calls(arguments))
        return self._after_question([message], add_generation_prompt=False)

    def loop(self, *arguments: dict[str, Any], text: str = "", thought: str = "") -> str:
        """As `reply`, with the calls' results and the prompt to go on."""
        calls = self._calls(arguments)
        results = [Message("tool", RESULT, TOOL.name, tool_call_id=call.id) for call in calls]
        message = Message("assistant", text, reasoning=thought, tool_calls=calls)
        return self._after_question([message, *results], add_generation_prompt=True)

    def takes_results(self) -> bool:
        """Whether the template renders a tool's result after a message that holds its calls as text."""
        result = Message("tool", RESULT, TOOL.name, tool_call_id=self._calls(({},))[0].id)
        return RESULT in self._after_question([Message("assistant", ANSWER), result], add_generation_prompt=True)

    def written(self, text: str) -> str:
        """What the model writes of this: all that comes before a token that ends its reply."""
        return text[: min((text.index(end) for end in self.ends if end in text), default=len(text))]

    def _calls(self, arguments: tuple[dict[str, Any], ...]) -> tuple[ToolCall, ...]:
        return tuple(
            ToolCall(fill(self.id_pattern, {NAME: TOOL.name, INDEX: str(index)}), TOOL.name, dump(given))
            for index, given in enumerate(arguments)
        )

    def _after_question(self, messages: list[Message], add_generation_prompt: bool) -> str:
        conversation = Conversation(
            [Message("user", QUESTION), *messages],
            add_generation_prompt,
            tools=self.tools,
            template_kwargs={"enable_thinking": True},
        )
        return self.render(conversation, self.arguments_as_text).rpartition(QUESTION)[2]
