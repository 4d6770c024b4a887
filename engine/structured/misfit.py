"""Says why a finished value does not fit its JSON schema.

The grammar reads every draft's spelling of a keyword, whichever draft a schema names, and so does this check.
Numbers are compared as the decimals that were written, since 0.07 is no multiple of 0.01 in floats.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jsonschema import Draft7Validator, Draft201909Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from engine.messages import SchemaCheck
from engine.structured.schema_pattern import matches

_Schema = dict[str, Any]
_Errors = Iterator[ValidationError]

# The keywords that hold plain values, and those that hold a map from names to schemas.
_HOLDING_VALUES = ("const", "enum", "default", "examples")
_HOLDING_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")


def find_misfit(check: SchemaCheck) -> str:
    """Says why the value does not fit, as the end of a sentence, or returns "" if it fits.

    It quotes neither the value nor the schema's own words.
    """
    names: set[str] = set()

    def note_names(members: dict[str, Any]) -> dict[str, Any]:
        names.update(members)
        return members

    try:
        value = json.loads(check.text, parse_float=Decimal, object_hook=note_names)
    except (ValueError, ArithmeticError, RecursionError):
        return "it is not JSON"
    try:
        errors = list(_validator(check.schema, names).iter_errors(value))
    except Exception as error:  # a keyword with a value of the wrong type raises anything at all
        return f"the schema cannot be applied to it ({type(error).__name__}: {str(error)[:200]})"
    # `best_match` would descend into the options of a oneOf, whose own keywords the grammar has kept to.
    worst = best_match([error for error in errors if not error.context]) or next(iter(errors), None)
    return f"it breaks the keyword {worst.validator or 'false'!r} at {worst.json_path[:200]}" if worst else ""


def _validator(given: _Schema, names: set[str]) -> Any:
    """Builds a jsonschema validator for the schema. `names` are those of all the properties in the value."""
    schema = json.loads(json.dumps(given), parse_float=Decimal)
    parts = list(_schemas_in(schema))
    draft = validators.validator_for(schema, default=Draft202012Validator)
    if draft is Draft202012Validator and any(isinstance(part.get("items"), list) for part in parts):
        draft = Draft201909Validator  # the last in which `items` may be a list
    for part in parts:
        part.pop("$schema", None)  # where it meets one, jsonschema goes back to its own keywords
        if patterns := part.get("patternProperties"):
            part["patternProperties"] = {_for_re(pattern, names): each for pattern, each in patterns.items()}
    extended = validators.extend(draft, _KEYWORDS, type_checker=draft.TYPE_CHECKER.redefine("integer", _is_integer))
    return extended(schema, registry=Registry())  # with a registry of our own, no reference is ever fetched


def _schemas_in(node: object) -> Iterator[_Schema]:
    """A schema and all those within it, under unknown keywords too, since a reference may point there."""
    if isinstance(node, list):
        for each in node:
            yield from _schemas_in(each)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in _HOLDING_MAPS and isinstance(value, dict):
                yield from _schemas_in(list(value.values()))
            elif keyword not in _HOLDING_VALUES:
                yield from _schemas_in(value)


def _for_re(pattern: str, names: set[str]) -> str:
    """Rewrites a pattern so that `re` picks the same of these names as JavaScript would.

    Three of jsonschema's keywords use `re` for the names of properties.
    """
    picked = {name for name in names if matches(pattern, name)}
    try:
        if picked == set(filter(re.compile(pattern).search, names)):
            return pattern  # a reference may point through it
    except re.error:
        pass
    listed = "|".join(map(re.escape, sorted(picked))) if picked else "(?!)"
    return rf"^(?:{listed})\Z(?#{pattern.encode().hex()})"  # the comment keeps two that pick alike apart


def _is_integer(_: object, value: object) -> bool:
    if isinstance(value, Decimal):
        return value == value.to_integral_value()
    return isinstance(value, int) and not isinstance(value, bool)


# jsonschema calls each of the following for one keyword. An error needs no text, since only its keyword is told.


def _pattern(validator: Any, pattern: str, value: object, schema: _Schema) -> _Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("")


def _multiple_of(validator: Any, step: Decimal, value: Any, schema: _Schema) -> _Errors:
    if validator.is_type(value, "number") and Fraction(value) % Fraction(step):
        yield ValidationError("")


def _items(validator: Any, items: object, value: object, schema: _Schema) -> _Errors:
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, value, schema)


def _additional_items(validator: Any, further: object, value: object, schema: _Schema) -> _Errors:
    if isinstance(schema.get("items"), list):
        yield from Draft7Validator.VALIDATORS["additionalItems"](validator, further, value, schema)


def _exclusive_minimum(validator: Any, bound: Any, value: Any, schema: _Schema) -> _Errors:
    if isinstance(bound, bool):  # in draft 4, it only says how `minimum` is meant
        bound = schema.get("minimum") if bound else None
    if bound is not None and validator.is_type(value, "number") and value <= bound:
        yield ValidationError("")


def _exclusive_maximum(validator: Any, bound: Any, value: Any, schema: _Schema) -> _Errors:
    if isinstance(bound, bool):
        bound = schema.get("maximum") if bound else None
    if bound is not None and validator.is_type(value, "number") and value >= bound:
        yield ValidationError("")


_KEYWORDS = {
    "pattern": _pattern,
    "multipleOf": _multiple_of,
    "items": _items,
    "prefixItems": Draft202012Validator.VALIDATORS["prefixItems"],
    "additionalItems": _additional_items,
    "minimum": Draft202012Validator.VALIDATORS["minimum"],
    "maximum": Draft202012Validator.VALIDATORS["maximum"],
    "exclusiveMinimum": _exclusive_minimum,
    "exclusiveMaximum": _exclusive_maximum,
    "dependencies": Draft7Validator.VALIDATORS["dependencies"],
}
