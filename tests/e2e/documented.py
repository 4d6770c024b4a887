"""Requests whose replies must be exactly what /openapi.json says, with no field that it lacks."""

import functools
import json

from jsonschema import Draft202012Validator, validators

from config.settings import Settings
from server.api.app import App

_TYPES = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)  # 1.0 is not one
_Validator = validators.extend(Draft202012Validator, type_checker=_TYPES)


@functools.cache
def _validator(operation, media_type):
    document = App(Settings(), models=None).openapi()
    for schema in document["components"]["schemas"].values():
        if "properties" in schema:
            schema["additionalProperties"] = False
    entries = {entry["operationId"]: entry for methods in document["paths"].values() for entry in methods.values()}
    schema = entries[operation]["responses"]["200"]["content"][media_type]["schema"]
    return _Validator(schema | {"components": document["components"]})


def check(operation, data, media_type="application/json"):
    _validator(operation, media_type).validate(data)
    return data


def whole(server, operation, path, **body):
    return check(operation, server.post(path, **body))


def streamed(server, operation, path, **body):
    """The data of each event. Where events have names, each must be its data's type."""
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    events = []
    for text in response.text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in text.split("\n") if line)
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(check(operation, json.loads(fields["data"]), "text/event-stream"))
            assert fields.get("event") == events[-1].get("type")
    return events
