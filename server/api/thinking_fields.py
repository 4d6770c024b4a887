"""Every protocol's way to say whether a model thinks, and how hard."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from server.api.fields import Fields


def _or_switch(expand: Any) -> BeforeValidator:
    """Some clients give the object as true or false."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, bool | str) else value)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0, lt=2**31, description="Then the thinking is closed.")
    display: str = Field("", description="'omitted' leaves the thinking out of the reply.")


class ReasoningOptions(Fields):
    effort: str | None = Field(None, max_length=100)
    max_tokens: int | None = Field(None, ge=0, lt=2**31, description="Of thinking.")


_Thinking = Annotated[Thinking | None, _or_switch(lambda on: {"type": "enabled" if on is True else on or "disabled"})]
_Reasoning = Annotated[ReasoningOptions | None, _or_switch(lambda it: {"effort": None if it is True else it or "none"})]


class ThinkingFields(Fields):
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template, such as enable_thinking.")
    reasoning_effort: str | None = Field(None, description="Reaches the template. 'none' turns thinking off.")
    reasoning: _Reasoning = None
    thinking: _Thinking = None
    think: bool | str | None = Field(None, description="Ollama's: on, off, or an effort.")
    include_reasoning: bool = Field(True, description="False leaves the thinking out of the reply.")

    @property
    def effort(self) -> str | None:
        given = self.reasoning_effort, self.reasoning and self.reasoning.effort, self.think
        return next((each for each in given if each and isinstance(each, str)), None)

    @property
    def variables(self) -> dict[str, Any]:
        switch = self.thinking.type != "disabled" if self.thinking else self.think
        return ({"enable_thinking": switch} if isinstance(switch, bool) else {}) | self.chat_template_kwargs

    @property
    def thinking_budget(self) -> int | None:
        budgets = self.thinking and self.thinking.budget_tokens, self.reasoning and self.reasoning.max_tokens
        return next((each for each in budgets if isinstance(each, int)), None)

    @property
    def shows_thinking(self) -> bool:
        return self.include_reasoning and not (self.thinking and self.thinking.display == "omitted")
