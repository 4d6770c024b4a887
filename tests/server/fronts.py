"""The front end without sockets, for made-up models: a vocabulary of bytes, and a small template of each family."""

import asyncio
import functools
import json
from collections import Counter
from types import SimpleNamespace

import tokenizers
from tokenizers import decoders, pre_tokenizers

from config.settings import Settings
from engine.messages import Output
from engine.structured.matchers import Matchers
from server.api.chat.body import ChatBody
from server.api.chat.writer import ChatWriter
from server.api.completions.body import CompletionBody
from server.api.completions.writer import TextWriter
from server.http.body import parse_body
from server.inference.model_defaults import API_DEFAULTS, ModelDefaults
from server.inference.reply import GenerationReply
from server.inference.service import Service
from server.text.chat_template import load_chat_template
from server.text.grammar_check import GrammarChecker
from server.text.tokenizer import Tokenizer

TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>"),
]
ASK = [{"role": "user", "content": "hi"}]
WEATHER = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "city": {"type": "string"},
        "unit": {"enum": ["C", "1"]},
        "place": {"$ref": "#/$defs/place"},
    },
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "array", "items": {"type": ["boolean", "null"]}, "maxItems": 2}},
}


def tools(strict=False, parameters=WEATHER, description="Gives the weather."):
    weather = {"name": "weather", "description": description, "parameters": parameters, "strict": strict}
    return [{"type": "function", "function": function} for function in (weather, {"name": "now", "strict": strict})]


def template(call, around="%s", header="<|turn|>{{ m.role }}\n"):
    calls = around % ("{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}")
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{{ note }}{{ reasoning_effort }}"
        "{% for m in messages %}" + header + "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
        "{{ m.tool_call_id }}{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% if enable_thinking %}<think>\n"
        "{% elif enable_thinking is false %}<think></think>\n{% endif %}{% endif %}"
    )


_ARGUMENTS = "{{ f.arguments | tojson }}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
TEMPLATES = {
    "built-in": "{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}",
    "hermes": template("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "qwen-xml": template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "llama3": template(
        "{% if loop.length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        '{"name": "{{ f.name }}", "parameters": ' + _ARGUMENTS + "}",
        header="{{ m.role }}<|end_header_id|>\n\n",
    ),
    "mistral-list": template(_NINE + "{{ f | tojson }}" + _COMMA, "[TOOL_CALLS][%s]"),
    "mistral-named": template(_NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS),
    "mistral-id": template(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS),
    "lfm2": template(
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
        + _COMMA
        + "{% endfor %})"
        + _COMMA,
        "<|tool_call_start|>[%s]<|tool_call_end|>",
    ),
}
FOREIGN = template("<run {{ f.name }}>{{ f.arguments.values() | join(' ') }}</run>")  # arguments without their names


def byte_tokenizer(special=(), added=(), turns=True, **options):
    from transformers import PreTrainedTokenizerFast

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*["<|end|>", "<|turn|>"] * turns, *special])
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in added])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "<|end|>"} | options))


_checker = functools.cache(GrammarChecker)  # each starts a process, so fronts with one vocabulary share it


def parsed(body):
    model, body = (CompletionBody, body) if "prompt" in body else (ChatBody, {"messages": ASK} | body)
    return parse_body(json.dumps(body).encode(), model, 128)


class Front:
    def __init__(self, source, tokenizer, ends=(), family=""):
        self.tokenizer = tokenizer
        self.matchers = Matchers(tokenizer.vocabulary)
        link = SimpleNamespace(ready=SimpleNamespace(max_model_len=1 << 20), waiting=Counter(), submit=lambda *_: 0)
        link.check_open = link.abort = link.forget = link.pause = link.resume = lambda *_: None
        defaults = ModelDefaults(API_DEFAULTS, None, {}, frozenset({tokenizer.eos_id, *ends}))
        self.template = load_chat_template(tokenizer, source, ends, family)
        self._service = Service(Settings(), tokenizer.size, tokenizer, self.template, defaults, link)
        self._service._checker = _checker(tokenizer.vocabulary)

    def prepare(self, **body):
        return asyncio.run(self._service.prepare(parsed(body).to_request()))

    def prompt(self, **body):
        return self.tokenizer.backend.decode(self.prepare(**body).prompts[0].tokens, skip_special_tokens=False)

    def allows(self, text, **body):
        """Whether the request's grammar takes this as a whole reply."""
        matcher = self.matchers.start(self.prepare(**body).prompts[0].sampling.grammar)
        tokens = self.tokenizer.encode(text, False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def reply(self, *said, finish="stop", **body):
        """The whole reply, where the model says these texts or token lists, one for each choice, in turns."""
        generation = self.prepare(n=len(said), **body)
        runs = [self.tokenizer.encode(each, False) if isinstance(each, str) else each for each in said]
        writer = (TextWriter if "prompt" in body else ChatWriter)(generation, parsed(body))

        async def read():
            return [piece async for piece in GenerationReply(generation, writer, False, {}).whole()]

        async def speak():
            for place in range(max(map(len, runs)) + 1):
                for choice, run in enumerate(runs):
                    if place <= len(run) and generation._open:
                        generation.on_output(Output(0, choice, run[place : place + 1], None if run[place:] else finish))

        async def whole():
            # The reply starts the generation, and is waiting for it by the time that the model speaks.
            pieces, _ = await asyncio.gather(read(), speak())
            return b"".join(pieces)

        return json.loads(asyncio.run(whole()))

    def outcome(self, said, **body):
        """The reasoning, text, calls and finish reason of one choice."""
        [choice] = self.reply(said, **body)["choices"]
        message = choice["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
        return message.get("reasoning"), message["content"], calls, choice["finish_reason"]


@functools.cache
def _vocabulary(tags):
    return byte_tokenizer(**({} if tags == "text" else {tags: TAGS}))


@functools.cache
def front(family, tags="special"):
    """`tags` says what the vocabulary makes of TAGS: special tokens, other added tokens, or text."""
    return Front(TEMPLATES.get(family, family), _vocabulary(tags))
