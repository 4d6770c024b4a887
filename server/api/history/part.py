"""One part of a message's content, or one item of a history. There are dozens of kinds, so they stay plain JSON."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from server.errors import ApiError


class ContentPart(BaseModel):
    """Any part or block of OpenAI's or Anthropic's protocols, with the fields of its type."""

    type: str = Field("text", examples=["text", "thinking", "tool_use", "tool_result"])
    text: str | None = None


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or an array of content parts")
    return [{"text": content}] if isinstance(content, str) else content


Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Content = Annotated[Objects | None, BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart] | None)]


@dataclass(frozen=True, slots=True)
class Part:
    """A JSON object of a request, whose fields are checked as they are read."""

    fields: dict[str, Any]
    param: str  # its place in the request

    @classmethod
    def each(cls, listed: list[Any] | None, param: str) -> list["Part"]:
        """The parts in a list, which is at the place `param` in the request."""
        return [cls._of(value, f"{param}[{place}]") for place, value in enumerate(listed or [])]

    @classmethod
    def _of(cls, value: Any, param: str) -> "Part":
        if not isinstance(value, dict):
            raise ApiError(400, f"Invalid {param!r}: Input should be an object.", param)
        return cls(value, param)

    @property
    def kind(self) -> str:
        return self.text("type")

    def text(self, name: str, required: bool = False) -> str:
        """A field that holds a string. It is empty if absent."""
        value = self.fields.get(name)
        param = f"{self.param}.{name}"
        if value is None and required:
            raise ApiError(400, f"{param!r} is required.", param, "missing_required_parameter")
        if not isinstance(value, str | None):
            raise ApiError(400, f"Invalid {param!r}: Input should be a valid string.", param)
        return value or ""

    def part(self, name: str) -> "Part":
        """A field that holds an object. It is empty if absent."""
        return self._of(self.fields.get(name) or {}, f"{self.param}.{name}")

    def parts(self, name: str) -> list["Part"]:
        """A field that holds a list of parts. A string or an object stands for a list of one."""
        value = self.fields.get(name)
        if isinstance(value, list):
            return self.each(value, f"{self.param}.{name}")
        if value is None:
            return []
        if isinstance(value, str):
            value = {"text": value}
        return [self._of(value, f"{self.param}.{name}")]
