"""A message's content in OpenAI's protocols: a string, or an array of parts."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from server.api.fields import Fields
from server.errors import ApiError, unsupported


class ContentPart(Fields):
    type: str = Field("text", max_length=100)
    text: str | None = None
    refusal: str | None = None


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or an array of content parts")
    return [{"text": content}] if isinstance(content, str) else content


_Parts = Annotated[list[ContentPart], Field(fail_fast=True)]
Content = Annotated[_Parts | None, BeforeValidator(_as_parts, json_schema_input_type=str | _Parts | None)]


def text_of(parts: list[ContentPart] | None, param: str) -> str:
    """`param` names the content itself."""
    texts = []
    for position, part in enumerate(parts or []):
        where = f"{param}[{position}]"
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(where, f"Content of type {part.type!r}")
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise ApiError(400, f"{where!r} holds no text.", where)
        texts.append(text)
    return "\n".join(texts)
