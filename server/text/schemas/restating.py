"""Restates keywords that a grammar lacks, such as `not` and `if`, in those that it has.

Each restatement means exactly the same, or is left out. It is a list of options, of which a value must fit one.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from server.text.formats.arguments import keywords, words_of
from server.text.schemas.patterns import other_than

Schema = dict[str, Any] | bool
Options = list[Schema]

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_WORD_CHARACTERS = 200
_MOST_ARRAYS = 400


def restatements(schema: dict[str, Any]) -> Iterator[Options]:
    """A restatement of each such keyword of the schema. Raises where a keyword's value has the wrong type."""
    if "not" in schema and (options := _opposite(schema["not"])) is not None:
        yield options
    if "if" in schema and (options := _opposite(schema["if"])) is not None:
        otherwise = [{"allOf": [option, schema.get("else", True)]} for option in options]
        yield [{"allOf": [schema["if"], schema.get("then", True)]}, *otherwise]
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, needed in schema.get(keyword, {}).items():
            needed = [needed] if isinstance(needed, str) else needed
            yield [{"properties": {name: False}}, {"required": needed} if isinstance(needed, list) else needed]
    if "oneOf" in schema and (options := _exactly_one(schema["oneOf"])) is not None:
        yield options
    if schema.get("uniqueItems") and (arrays := _distinct_arrays(schema)):
        yield [{"enum": arrays}]
    if isinstance(names := schema.get("propertyNames"), dict) and (words := words_of(names)):
        yield [{"properties": dict.fromkeys(words, True), "additionalProperties": False}]


def _opposite(schema: Schema) -> Options | None:
    """The options for a value that does not fit the schema, or None if they cannot be stated.

    A value breaks a schema if it breaks any one of its keywords.
    """
    if isinstance(schema, bool):
        return [] if schema else [True]
    options: Options = []
    for keyword in sorted(keywords(schema)):
        if (broken := _breaking(keyword, schema[keyword])) is None:
            return None
        options += broken
    return options


def _breaking(keyword: str, value: Any) -> Options | None:
    """The options for a value that breaks this one keyword, or None if they cannot be stated."""
    if keyword == "required":
        return [{"type": "object", "properties": {name: False}} for name in value]
    if keyword == "type":
        kinds = value if isinstance(value, list) else [value]
        if "integer" not in kinds:
            return _of_other_types(kinds)
    if keyword in ("const", "enum"):
        words = [value] if keyword == "const" else value
        if all(isinstance(word, str) for word in words) and len("".join(words)) <= _MOST_WORD_CHARACTERS:
            return [{"anyOf": [{"type": "string", "pattern": other_than(words)}, *_of_other_types(["string"])]}]
        if len(words) == 1 and isinstance(words[0], bool):
            return [{"anyOf": [{"enum": [not words[0]]}, *_of_other_types(["boolean"])]}]
    if keyword == "properties":
        opposites = {name: _opposite(each) for name, each in value.items()}
        if None not in opposites.values():
            return [
                {"type": "object", "required": [name], "properties": {name: {"anyOf": each}}}
                for name, each in opposites.items()
                if each
            ]
    if keyword == "anyOf":
        refusals = _refusals(value)
        if refusals is not None:
            return [{"allOf": refusals}]
    return [value] if keyword == "not" else None


def _refusals(schemas: Options) -> list[Schema] | None:
    """For each schema, one that allows just what it does not. None unless all of those can be stated."""
    opposites = [_opposite(schema) for schema in schemas]
    if None in opposites:
        return None
    return [{"anyOf": options} if options else False for options in opposites]


def _of_other_types(kinds: list[str]) -> Options:
    others = [kind for kind in _TYPES if kind not in kinds]
    return [{"type": others}] if others else []


def _exactly_one(options: Options) -> Options | None:
    """Restates `oneOf` for objects that differ in what they require. llguidance tells others apart by itself."""
    are_objects = all(isinstance(each, dict) and "required" in each for each in options)
    if len(options) > 4 or not are_objects:
        return None
    refusals = _refusals(options)
    if refusals is None:
        return None
    return [{"allOf": [each, *refusals[:place], *refusals[place + 1 :]]} for place, each in enumerate(options)]


def _distinct_arrays(schema: dict[str, Any]) -> list[list[str]]:
    """Every array without a repeat that the schema's short list of words can make. Empty if they are too many."""
    items = schema.get("items")
    if schema.get("type") != "array" or "prefixItems" in schema or not isinstance(items, dict):
        return []
    words = list(dict.fromkeys(words_of(items)))
    if len("".join(words)) > _MOST_WORD_CHARACTERS:
        return []
    lengths = range(min(len(words), schema.get("maxItems", len(words))) + 1)
    orders = (list(order) for length in lengths for order in itertools.permutations(words, length))
    arrays = list(itertools.islice(orders, _MOST_ARRAYS + 1))
    return arrays if words and len(arrays) <= _MOST_ARRAYS else []
