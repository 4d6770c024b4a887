"""What a streamed reply says, for comparing it with another."""

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"


def whole(chunks):
    """All that a stream says, however it was cut into chunks."""
    said = {"usage": chunks[-1]["usage"]}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        calls = choice.get("delta", {}).get("tool_calls") or []
        parts = {"text": choice.get("text"), "finish": choice["finish_reason"], **(choice.get("logprobs") or {})}
        for name, part in [*parts.items(), *(pair for call in calls for pair in call["function"].items())]:
            said.setdefault((choice["index"], name), []).extend(part or ())
    return said


def streamed(server, path, body):
    return whole(server.stream(path, **body, stream_options={"include_usage": True}))
