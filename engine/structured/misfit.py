"""Says why a finished value does not fit its JSON schema."""

import json
from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from engine.messages import SchemaCheck


def _pattern(validator: Any, pattern: str, instance: object, schema: object) -> Iterator[ValidationError]:
    """Python's own `re` lacks much that schemas use, such as \\p{L} and JavaScript's named groups."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError("")


def find_misfit(check: SchemaCheck) -> str:
    """The end of a sentence, or nothing if the value fits. It quotes neither the value nor the schema's own words."""
    try:
        value = json.loads(check.text)
    except (ValueError, RecursionError):
        return "it is not JSON"
    draft = validators.validator_for(check.schema, default=Draft202012Validator)
    # Schemas that name no draft use the older spelling too.
    extended = validators.extend(
        draft, {"pattern": _pattern, "dependencies": validators.Draft7Validator.VALIDATORS["dependencies"]}
    )
    try:  # with a registry of our own, no reference is ever fetched
        errors = list(extended(check.schema, registry=Registry()).iter_errors(value))
    except Exception as error:  # a keyword with a value of the wrong type raises anything at all
        return f"the schema cannot be applied to it ({type(error).__name__}: {str(error)[:200]})"
    # `best_match` would descend into the options of a oneOf, whose own keywords the grammar has kept to.
    worst = best_match([error for error in errors if not error.context]) or next(iter(errors), None)
    return f"it breaks the keyword {worst.validator or 'false'!r} at {worst.json_path[:200]}" if worst else ""
