"""Requests whose replies must be exactly what /openapi.json says, with no field that it lacks."""

import json

from pydantic import TypeAdapter

from server.api.openapi import OPERATIONS


def whole(server, operation, path, **body):
    reply = server.post(path, **body)
    OPERATIONS[operation].reply.model_validate(reply, strict=True, extra="forbid")
    return reply


def streamed(server, operation, path, **body):
    """The data of each event. Where events have names, each must be its data's type."""
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    shape = TypeAdapter(OPERATIONS[operation].events[0] | OPERATIONS[operation].events[-1])
    events = []
    for text in response.text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in text.split("\n") if line)
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            shape.validate_python(events[-1], strict=True, extra="forbid")
            assert fields.get("event") == events[-1].get("type")
    return events
