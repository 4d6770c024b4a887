"""A tool's arguments: their schema, whole or one by one, and their values as models spell them."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

import msgspec

from server.text.conversation import Tool

KINDS = frozenset({"string", "number", "boolean", "null", "array", "object"})
_KIND_OF = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}
_MOST_OPTIONS = 64
_SEPARABLE = {"type", "properties", "required", "additionalProperties"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_JSON_NAMES = {"true": True, "false": False, "null": None}

warnings.filterwarnings("ignore", module="<argument>")  # Python warns of odd escapes in what it parses


@dataclass(frozen=True)
class Parameter:
    """One property of the schema of a tool's arguments."""

    name: str
    schema: dict[str, Any]
    required: bool


def schema_of(tool: Tool) -> dict[str, Any]:
    """The schema of the tool's arguments, which are always an object."""
    return (tool.parameters or {"additionalProperties": False}) | {"type": "object"}


def parameters_of(schema: dict[str, Any]) -> list[Parameter] | None:
    """An object's properties, one by one. None where its schema says more than they do, or leaves their names open."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (keywords(schema) <= _SEPARABLE and isinstance(properties, dict) and isinstance(required, list)):
        return None
    if "properties" not in schema and schema.get("additionalProperties") is not False:
        return None
    if not all(re.fullmatch(r"[\w.-]+", name) and isinstance(each, dict) for name, each in properties.items()):
        return None
    if not all(isinstance(name, str) and name in properties for name in required):
        return None
    if _OTHER_REFERENCE.search(json.dumps(schema)):
        return None
    return [Parameter(name, each, name in required) for name, each in properties.items()]


def separable_part(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without its rules for the whole object, unless those may bring properties of their own."""
    if '"properties"' in json.dumps([schema.get(key) for key in ("anyOf", "oneOf", "then", "else")]):
        return schema
    return {key: value for key, value in schema.items() if key in _SEPARABLE | _ANNOTATIONS}


def standalone(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of the root, with the definitions that it may refer to."""
    if "$ref" not in str(schema):
        return schema
    return schema | {key: root[key] for key in _DEFINITIONS if key in root}


def keywords(schema: dict[str, Any]) -> set[str]:
    """The schema's keywords that restrict a value."""
    return schema.keys() - _ANNOTATIONS


def options_of(schema: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas of which a value fits at least one, with references and unions taken apart where that is plain.

    `oneOf` counts as `anyOf`.
    """
    options = []
    waiting = [schema]
    for _ in range(_MOST_OPTIONS):
        each = waiting.pop(0)
        parts = _parts_of(each, root)
        if isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts):
            waiting += parts
        else:
            options.append(each)
        if not waiting:
            return options
    return [schema]


def _parts_of(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """What a plain reference or union consists of, which may be malformed. None for any other schema."""
    used = keywords(schema)
    if used == {"$ref"}:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        return [root[section].get(name)] if section in _DEFINITIONS and isinstance(root.get(section), dict) else None
    if used in ({"anyOf"}, {"oneOf"}):
        return schema[used.pop()]
    if isinstance(schema.get("type"), list) and not used & {"enum", "const"}:
        return [{"type": "null"} if kind == "null" else schema | {"type": kind} for kind in schema["type"]]
    return None


def kind_of(value: Any) -> str:
    """The JSON type of a value, with integers counted as numbers."""
    return _KIND_OF.get(type(value), "null")


def kinds_of(options: list[dict[str, Any]]) -> frozenset[str]:
    """The types that a value may have, as far as the schemas name them."""
    types = (str(each.get("type")) for each in options)
    named = frozenset("number" if kind == "integer" else kind for kind in types)
    return named if named <= KINDS else KINDS


def is_free_text(schema: dict[str, Any]) -> bool:
    """Whether the schema allows every string, and nothing else."""
    return schema.get("type") == "string" and keywords(schema) == {"type"}


def is_text_or_null(options: list[dict[str, Any]]) -> bool:
    """Whether the schemas allow every string, and nothing else but perhaps null."""
    return any(map(is_free_text, options)) and kinds_of(options) <= {"string", "null"}


def words_of(schema: dict[str, Any]) -> list[str]:
    """The strings that a schema lists, where it allows nothing else."""
    words = [schema["const"]] if "const" in schema else schema.get("enum")
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else []


def dump(value: Any) -> str:
    """A value as JSON, with every character as itself."""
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
    """Lets a Python literal hold JSON's true, false and null."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node
