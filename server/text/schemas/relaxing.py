"""Makes of a schema one that a grammar can enforce, and gives up no more keywords than it must.

llguidance passes over the keywords that it lacks, so those stay where they are, and references into them hold.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from server.errors import ApiError
from server.text.grammar_check import TOO_LARGE, check_length
from server.text.schemas.patterns import followable
from server.text.schemas.restating import restatements

_HOLDING_ONE = ("items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "propertyNames")
_HOLDING_LISTS = ("items", "prefixItems", "allOf", "anyOf", "oneOf")
_HOLDING_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_UNENFORCED = {
    *("oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "uniqueItems"),
    *("contains", "unevaluatedItems", "unevaluatedProperties", "minProperties", "maxProperties", "divisibleBy"),
    *("$dynamicRef", "$recursiveRef", "extends", "disallow"),
}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Each can be enforced, but not in every form or with every neighbour. They are given up in this order.
_DOUBTFUL = ({"patternProperties"}, _NUMERIC, {"pattern"}, {"format", "minLength", "maxLength"}, {"$ref"})
_MOST_RESTATED = 200  # schemas within one
_MOST_OPTIONS = 32  # that restatements may multiply one schema into
_MOST_OPTIONAL_PROPERTIES = 1000  # each is a way to go on at every comma, and llguidance fails a reply with too many


@dataclass(frozen=True)
class Relaxation:
    """A form of a schema from which to make a grammar."""

    schema: dict[str, Any]
    needs_check: bool  # a value that the grammar allows may still not fit the original schema


def relaxations(schema: dict[str, Any], param: str) -> Iterator[Relaxation]:
    """Ever looser forms of the schema to try. `param` is the field to blame if it is too large."""
    check_length(json.dumps(schema), param)
    needs_check = False
    restatements_left = _MOST_RESTATED

    def restated(node: dict[str, Any]) -> dict[str, Any]:
        nonlocal restatements_left
        if not _UNENFORCED.isdisjoint(node):
            restatements_left -= 1
        return _with_followable_pattern(_restated(node) if restatements_left > 0 else node)

    def followed(node: dict[str, Any]) -> dict[str, Any]:
        nonlocal needs_check
        _check_size(node, param)
        changed = _with_followable_pattern(node)
        if changed is not node or any(node[keyword] is not False for keyword in node.keys() & _UNENFORCED):
            needs_check = True
        return changed

    loose = _rewrite(schema, followed)
    yield Relaxation(_rewrite(schema, restated), needs_check)
    yield Relaxation(loose, needs_check)
    for keywords in (*_DOUBTFUL, set().union(*_DOUBTFUL)):
        yield Relaxation(_rewrite(loose, partial(_without, keywords=keywords)), needs_check=True)


def _rewrite(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Changes a schema, and then each schema within the result."""
    if not isinstance(schema, dict):
        return schema
    changed = dict(change(schema))
    for keyword, value in changed.items():
        if isinstance(value, list) and keyword in _HOLDING_LISTS:
            changed[keyword] = [_rewrite(each, change) for each in value]
        elif isinstance(value, dict) and keyword in _HOLDING_MAPS:
            changed[keyword] = {name: _rewrite(each, change) for name, each in value.items()}
        elif keyword in _HOLDING_ONE:
            changed[keyword] = _rewrite(value, change)
    return changed


def _also(schema: dict[str, Any], more: list[dict[str, Any]]) -> dict[str, Any]:
    """The schema with more that a value must fit. Those come last, so that the properties keep their order."""
    own = schema.get("allOf", [])
    return schema | {"allOf": own + more} if more and isinstance(own, list) else schema


def _with_followable_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with its pattern replaced by ones that a grammar can follow. The same object if none had to be."""
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return schema
    patterns = followable(pattern)
    if patterns == [pattern]:
        return schema
    return _also(_without(schema, {"pattern"}), [{"pattern": each} for each in patterns])


def _restated(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with restatements of the keywords that a grammar lacks, as far as those stay small."""
    more = []
    count = 1
    with contextlib.suppress(TypeError, AttributeError):  # the last check says what is wrong with it
        for options in restatements(schema):
            # What holds such keywords itself would be restated once for each copy, and so on at every level.
            if count * len(options) <= _MOST_OPTIONS and not _mentions_unenforced(options):
                count *= max(1, len(options))
                more.append({"anyOf": options or [False]})
    return _also(schema, more)


def _mentions_unenforced(options: list[Any]) -> bool:
    used: set[str] = set()

    def note(node: dict[str, Any]) -> dict[str, Any]:
        used.update(node)
        return node

    _rewrite({"anyOf": options}, note)
    return not used.isdisjoint(_UNENFORCED)


def _without(schema: dict[str, Any], keywords: set[str]) -> dict[str, Any]:
    """The schema without these keywords.

    Of `$ref`, it is the neighbours that go: with those, llguidance cannot follow a circle.
    """
    if "$ref" in keywords & schema.keys():
        return {key: schema[key] for key in ("$ref", "$schema", "$id", "id", "$defs", "definitions") if key in schema}
    if "patternProperties" in keywords & schema.keys():
        keywords = keywords | {"additionalProperties"}
    return {key: value for key, value in schema.items() if key not in keywords}


def _check_size(schema: dict[str, Any], param: str) -> None:
    properties = schema.get("properties")
    required = schema.get("required")
    if isinstance(properties, dict):
        optional = len(properties) - (len(required) if isinstance(required, list) else 0)
        if optional > _MOST_OPTIONAL_PROPERTIES:
            message = (
                f"The schema is too large: an object has {optional} optional properties, and may have at most "
                f"{_MOST_OPTIONAL_PROPERTIES}."
            )
            raise ApiError(400, message, param, TOO_LARGE)
