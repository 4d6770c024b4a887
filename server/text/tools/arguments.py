"""A tool's arguments: their schema, whole or one by one, and their values as models spell them."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

import msgspec

from server.text.conversation import Tool

_DEFINITIONS = ("$defs", "definitions")
_SEPARABLE = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_JSON_NAMES = {"true": True, "false": False, "null": None}

warnings.filterwarnings("ignore", module="<argument>")  # Python warns of odd escapes in what it parses


@dataclass(frozen=True)
class Parameter:
    name: str
    schema: dict[str, Any]
    required: bool


def schema_of(tool: Tool) -> dict[str, Any]:
    return (tool.parameters or {"additionalProperties": False}) | {"type": "object"}


def parameters_of(tool: Tool) -> list[Parameter] | None:
    """None where the schema says more than its properties do one by one, or leaves their names open."""
    schema = schema_of(tool)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (
        schema.keys() <= {*_SEPARABLE, *_DEFINITIONS}
        and isinstance(properties, dict)
        and ("properties" in schema or schema.get("additionalProperties") is False)
        and all(re.fullmatch(r"[\w.-]+", name) and isinstance(each, dict) for name, each in properties.items())
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    ):
        return None
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    return [
        Parameter(name, each | shared if "$ref" in str(each) else each, name in required)
        for name, each in properties.items()
    ]


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_literal(text: str) -> Any:
    """The value of JSON or of a Python literal. Anything else stands for itself, as a string."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        value = ast.literal_eval(_JsonNames().visit(ast.parse(text.strip(), "<argument>", "eval")))
        return msgspec.json.decode(dump(value))  # refuses what JSON cannot hold
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
        return text


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node
