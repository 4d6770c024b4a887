"""Replies and conversations with tool calls, for the tests of parsers, grammars and prompts."""

import numpy as np

from server.text.parsing.delta_builder import DeltaBuilder
from tests.server.fronts import ASK


def parsed(syntax, pieces, cut=False):
    parts = DeltaBuilder(0)
    parser = syntax.parser(parts)
    [whole] = parts.drain()
    for piece in pieces:
        parser.push(piece)
        for delta in parts.drain():
            whole.extend(delta)
    parser.end(cut)
    parts.end()
    for delta in parts.drain():
        whole.extend(delta)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


def wander(model, rng, endings=("</parameter>", "</think>"), **body):
    """A random reply that the request's grammar allows, leaning to tags and to whatever closes something."""
    matcher = model.matchers.start(model.prepare(**body).prompts[0].sampling.grammar)
    weights = np.ones(model.tokenizer.size)
    triggers = [token for token, tag in model.tokenizer.added.items() if tag.content in ("<tool_call>", "[TOOL_CALLS]")]
    weights[model.tokenizer.encode(",;<[", False) + triggers] = 30
    weights[[*model.tokenizer.encode('"}])', False), model.tokenizer.eos_id]] = 50
    endings = [model.tokenizer.encode(text, False) for text in endings]
    tokens = []
    while not matcher.is_stopped():
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)] > 0
        run = rng.choice(endings)
        if rng.random() > 0.2 or matcher.validate_tokens(run) < len(run):
            run = rng.choices(range(len(weights)), cum_weights=np.cumsum(weights * allowed))
        assert matcher.consume_tokens(run), matcher.get_error()
        tokens += run
        assert len(tokens) < 3000, model.tokenizer.backend.decode(tokens[:300], False)
    return tokens


NOW = {
    "built-in": ('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', "{0}\n{0}"),
    "hermes": ('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', "{0}\n{0}"),
    "qwen-xml": ("<tool_call>\n<function=now>\n</function>\n</tool_call>", "{0}\n{0}"),
    "llama3": ('{"name": "now", "parameters": {}}', "{0}; {0}"),
    "mistral-list": ('[TOOL_CALLS][{"name": "now", "arguments": {}}]', None),
    "mistral-named": ("[TOOL_CALLS]now[ARGS]{}", "{0}{0}"),
    "mistral-id": ("[TOOL_CALLS]now[CALL_ID]abc123xyz[ARGS]{}", "{0}{0}"),
    "lfm2": ("<|tool_call_start|>[now()]<|tool_call_end|>", None),
}


def loop(first='{"city": "Oslo"}', second='{"city": "Rome"}', result="Cold", ids=("call_1", "call_2"), **extra):
    calls = [
        {"id": call, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for call, arguments in zip(ids, (first, second), strict=True)
    ]
    return [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": calls, **extra},
        {"role": "tool", "tool_call_id": ids[0], "content": result},
        {"role": "tool", "tool_call_id": ids[1], "content": [{"type": "text", "text": "Warm"}]},
    ]
