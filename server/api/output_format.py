"""The two fields that ask for structured output: OpenAI's `response_format` and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from server.api.fields import Fields
from server.errors import ApiError, unsupported
from server.text.conversation import OutputFormat

_ANY_OBJECT = {"type": "object"}


class JsonSchema(Fields):
    value: dict[str, Any] = Field(alias="schema", description="Always enforced, with or without `strict`.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def to_format(self) -> OutputFormat | None:
        if self.type != "json_schema":
            return None if self.type == "text" else OutputFormat("json", _ANY_OBJECT, "response_format")
        if self.json_schema is None:
            raise ApiError(400, "'response_format.json_schema' is required.", "response_format.json_schema")
        return OutputFormat("json", self.json_schema.value, "response_format")


def _decoded(schema: Any) -> Any:
    try:
        return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema  # bounds the depth
    except ValueError:
        raise ValueError("Input should be a JSON schema, as an object or as the text of one") from None


_Schema = Annotated[
    dict[str, Any] | None, BeforeValidator(_decoded, json_schema_input_type=dict[str, Any] | str | None)
]


class StructuredOutputs(Fields):
    """Takes one of json, json_object, regex, choice and grammar."""

    json_schema: _Schema = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = Field(None, description="Lark or GBNF.")
    structural_tag: Any = Field(None, description="Not supported.")
    whitespace_pattern: Any = Field(None, description="Not supported.")
    disable_any_whitespace: Any = Field(None, description="Not supported.")
    disable_additional_properties: Any = Field(None, description="Not supported.")

    def to_formats(self) -> list[OutputFormat]:
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name):
                raise unsupported(f"structured_outputs.{name}")
        given = [
            OutputFormat("json", self.json_schema, "structured_outputs.json"),
            OutputFormat("json", _ANY_OBJECT if self.json_object else None, "structured_outputs.json_object"),
            OutputFormat("regex", self.regex, "structured_outputs.regex"),
            OutputFormat("choice", self.choice, "structured_outputs.choice"),
            OutputFormat("grammar", self.grammar, "structured_outputs.grammar"),
        ]
        return [each for each in given if each.value is not None]


def output_format(response: ResponseFormat | None, structured: StructuredOutputs | None) -> OutputFormat | None:
    given = structured.to_formats() if structured else []
    if response and (asked := response.to_format()):
        given.insert(0, asked)
    if len(given) > 1:
        raise ApiError(400, f"Give only one of {given[0].param!r} and {given[1].param!r}.", given[1].param)
    return given[0] if given else None
