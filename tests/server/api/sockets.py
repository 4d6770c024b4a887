"""A client's side of the Responses WebSocket."""

import json

from tests.e2e.live import PATIENCE

ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


def answer(socket):
    events = [json.loads(socket.recv(PATIENCE))]
    while events[-1]["type"] not in ENDS:
        events.append(json.loads(socket.recv(PATIENCE)))
    return events


def turn(socket, **body):
    socket.send(json.dumps({"type": "response.create", "store": False} | body))
    return answer(socket)
