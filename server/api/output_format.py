"""The two fields that ask for structured output: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from server.api.fields import Fields
from server.errors import ApiError, unsupported
from server.text.conversation import OutputFormat

ANY_OBJECT = {"type": "object"}


class JsonSchema(Fields):
    value: dict[str, Any] = Field(ANY_OBJECT, alias="schema", description="Always enforced, with or without `strict`.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: dict[str, Any] | None = Field(None, alias="schema", description="llama.cpp's place for the schema.")

    def to_format(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        if self.type == "json_object" or (self.value and not self.json_schema):
            return OutputFormat("json", self.value or ANY_OBJECT, "response_format")
        if self.json_schema is None:
            raise ApiError(400, "'response_format.json_schema' is required.", "response_format.json_schema")
        return OutputFormat("json", self.json_schema.value, "response_format")


def _decoded(schema: Any) -> Any:
    """Parses a schema that was given as text."""
    try:
        return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema  # bounds the depth
    except ValueError:
        raise ValueError("Input should be a JSON schema, as an object or as the text of one") from None


Schema = Annotated[dict[str, Any] | None, BeforeValidator(_decoded, json_schema_input_type=dict[str, Any] | str | None)]


class StructuredOutputs(Fields):
    """Takes one of json, json_object, regex, choice and grammar."""

    json_schema: Schema = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = Field(None, description="Lark or GBNF.")
    structural_tag: Any = Field(None, description="Not supported.")
    whitespace_pattern: Any = Field(None, description="Not supported.")
    disable_any_whitespace: Any = Field(None, description="Not supported.")
    disable_additional_properties: Any = Field(None, description="Not supported.")

    def to_formats(self) -> list[OutputFormat]:
        """A format for each field that is set."""
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name):
                raise unsupported(f"structured_outputs.{name}")
        given = [
            OutputFormat("json", self.json_schema, "structured_outputs.json"),
            OutputFormat("json", ANY_OBJECT if self.json_object else None, "structured_outputs.json_object"),
            OutputFormat("regex", self.regex, "structured_outputs.regex"),
            OutputFormat("choice", self.choice, "structured_outputs.choice"),
            OutputFormat("grammar", self.grammar, "structured_outputs.grammar"),
        ]
        return [each for each in given if each.value is not None]


def only_format(given: list[OutputFormat]) -> OutputFormat | None:
    """The one format that a request asks for, or a 400 if it asks for two.

    Clients for several servers give one schema under several names, or beside a plain request for JSON.
    """
    if any(each.kind == "json" and each.value != ANY_OBJECT for each in given):
        given = [each for each in given if each.value != ANY_OBJECT]
    if not given:
        return None
    first, *others = given
    for other in others:
        if other.value != first.value:
            raise ApiError(400, f"Give only one of {first.param!r} and {other.param!r}.", other.param)
    return first
