"""Server-sent events, as a server under test would send them."""

import json


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def text(words, finish=None):
    return event(choices=[{"text": words, "finish_reason": finish}])
