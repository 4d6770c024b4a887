"""A short template for each family of chat formats, and what its models write."""

import functools
import json
from dataclasses import dataclass

from tests.server.fronts import Front, byte_tokenizer

CITY = 'O"slo, {é}] <b> \\ 🦜\n1'
ARGUMENTS = {"days": 2, "city": CITY, "place": [True, None]}
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
_PAIRS = "{% for k, v in f.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"


@dataclass(frozen=True)
class Family:
    template: str | None  # None: the one that Octavo supplies
    tags: str
    ends: str  # the tokens that end a reply; the first is EOS
    thought: str  # with %s for the thinking, after a prompt that asks for it
    weather: str  # a call with ARGUMENTS
    now: str  # a call without any
    both: str | None  # None where a reply holds one call
    answer: str = "%s"
    remark: str = "%s"  # text before a call


def _calls(weather, now, around="%s", between=""):
    return {"weather": around % weather, "now": around % now, "both": around % f"{weather}{between}{now}"}


FAMILIES = {
    "glm": Family(
        _TOOLS + "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>\n"
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{{ '\n' if m.content }}{% endif %}"
        "{{ m.content }}"
        + _CALLS + "{{ '\n' }}<tool_call>{{ f.name }}\n" + _PAIRS + "<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE
        + "</arg_value>\n{% endfor %}</tool_call>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{{ '\n<think></think>' if enable_thinking is false }}{% endif %}",
        "<|assistant|> <think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<|user|> <|observation|>",
        "\n<think>%s</think>\n",
        **_calls(
            f"<tool_call>weather\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n<arg_key>city</arg_key>\n"
            f"<arg_value>{CITY}</arg_value>\n<arg_key>place</arg_key>\n<arg_value>[true, null]</arg_value>\n"
            "</tool_call>",
            "<tool_call>now\n</tool_call>",
            between="\n",
        ),
    ),
    "gemma4": Family(
        '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
        "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
        + _TOOLS + "{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role | replace('assistant', 'model') }}\n"
        "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        + _CALLS + "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>{% endfor %}"
        + _CALLS + "{% for r in messages if r.tool_call_id == c.id %}"
        "<|tool_response>{{ show(r.content) }}<tool_response|>{% endfor %}{% endfor %}"
        "{% if m.content %}{{ m.content }}<turn|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n"
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}",
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
        "<eos> <turn|> <|tool_response>",
        "<|channel>thought\n%s\n<channel|>",
        **_calls(
            f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2,place:[true,null]}}<tool_call|>',
            "<|tool_call>call:now{}<tool_call|>",
        ),
    ),
    "harmony": Family(
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}" + _TOOLS + "<|end|>"
        "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% elif m.content or m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        "<|return|> <|call|>",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        " to=functions.now<|channel|>commentary json<|message|>{}",
        None,
        "<|channel|>final<|message|>%s",
        "<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
    ),
    "made-up messages": Family(
        _TOOLS + "{% for m in messages %}{% if m.reasoning %}<|from|>{{ m.role }}<|muse|>{{ m.reasoning }}<|over|>"
        "{% endif %}{% if m.content %}<|from|>{{ m.role }}<|say|>{{ m.content }}<|over|>{% endif %}"
        + _CALLS + "<|from|>assistant @{{ f.name }}<|do|>{{ f.arguments | tojson }}<|over|>{% endfor %}<|out|>"
        "{% endfor %}{% if add_generation_prompt %}<|from|>assistant{% endif %}",
        "<|from|> <|muse|> <|say|> <|do|> <|over|>",
        "<|out|>",
        "<|muse|>%s<|over|><|from|>assistant",
        **_calls(f" @weather<|do|>{_JSON}<|over|>", " @now<|do|>{}<|over|>", between="<|from|>assistant"),
        answer="<|say|>%s",
        remark="<|say|>%s<|over|><|from|>assistant",
    ),
    "kimi": Family(
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.role == 'tool' %}Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}<|tool_calls_section_begin|>" + _CALLS + "<|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant<|im_middle|>{% endif %}",
        "<|im_start|> <|im_middle|> <think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
        "[EOS] <|im_end|>",
        "<think>%s</think>",
        **_calls(
            f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
            "<|tool_call_begin|>functions.now:12<|tool_call_argument_begin|>{}<|tool_call_end|>",
            "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>",
        ),
    ),
    # It lists no tools, joins arguments as text, and has a name of its own for enable_thinking.
    "deepseek-v3.1": Family(
        "{% for m in messages %}{% if m.role == 'assistant' %}<｜Assistant｜></think>{{ m.content }}"
        "{% if m.tool_calls %}<｜tool▁calls▁begin｜>" + _CALLS
        + "{{ '<｜tool▁call▁begin｜>' + f.name + '<｜tool▁sep｜>' + f.arguments + '<｜tool▁call▁end｜>' }}{% endfor %}"
        "<｜tool▁calls▁end｜>{% endif %}<｜end▁of▁sentence｜>{% else %}<｜User｜>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}",
        "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
        "<｜tool▁sep｜> <｜tool▁call▁end｜>",
        "<｜end▁of▁sentence｜>",
        "%s</think>",
        **_calls(
            f"<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
            "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
            "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>",
        ),
    ),
    # It shows calls only where the content is null.
    "deepseek-v3": Family(
        "{% for m in messages %}{% if m.content is none %}<｜tool▁calls▁begin｜>{% elif m.role == 'assistant' %}"
        "<｜Assistant｜>{{ m.content }}<｜end▁of▁sentence｜>{% else %}<｜User｜>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<｜Assistant｜><think>\n{% endif %}",
        "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
        "<｜tool▁sep｜> <｜tool▁call▁end｜>",
        "<｜end▁of▁sentence｜>",
        "%s\n</think>\n\n",
        **_calls(
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{_JSON}\n```<｜tool▁call▁end｜>",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>",
            "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>",
            "\n",
        ),
    ),
    "deepseek_v4": Family(
        None,
        "<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜",
        "<｜end▁of▁sentence｜>",
        "%s</think>",
        **_calls(
            '<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
            f'<｜DSML｜parameter name="city" string="true">{CITY}</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="place" string="false">[true, null]</｜DSML｜parameter>\n</｜DSML｜invoke>\n',
            '<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n',
            "\n\n<｜DSML｜tool_calls>\n%s</｜DSML｜tool_calls>",
        ),
    ),
    # It only tells the model how to call, and how to wrap its answer.
    "granite3": Family(
        "{% if tools %}Reply with <|tool_call|> and a list." + _TOOLS + "{% endif %}"
        "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
        "{% for m in messages %}<|role|>{{ m.role }}:{{ m.content }}<|end_of_text|>{% endfor %}"
        "{% if add_generation_prompt %}<|role|>assistant:{% endif %}",
        "<|role|> <|tool_call|>",
        "<|end_of_text|>",
        "<think>%s</think>",
        **_calls(
            f'{{"name": "weather", "arguments": {_JSON}}}',
            '{"name": "now", "arguments": {}}',
            "<|tool_call|>[%s]",
            ", ",
        ),
    ),
    # It tells the model how to call, but shows no calls, and gives results as a user's turns.
    "smollm3": Family(
        '{% if tools %}Call with <tool_call>{"name": ..., "arguments": ...}</tool_call>.' + _TOOLS + "{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role | replace('tool', 'user') }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{{ '<think>\n\n</think>\n' if enable_thinking is false }}{% endif %}",
        "<|im_start|> <think> </think> <tool_call> </tool_call>",
        "<|im_end|>",
        "<think>\n%s\n</think>\n",
        **_calls(
            f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>',
            '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
            between="\n",
        ),
    ),
}  # fmt: skip


@functools.cache
def vocabulary(name, tags="special"):
    """`tags` says what the vocabulary makes of the family's tags: special tokens, other added tokens, or text."""
    family = FAMILIES[name]
    ends, own = family.ends.split(), family.tags.split()
    special, added = [*ends, *own * (tags == "special")], own * (tags == "added")
    tokenizer = byte_tokenizer(special, added, turns=False, eos_token=ends[0])
    return tokenizer, list(map(tokenizer.backend.token_to_id, ends))


@functools.cache
def family_front(name, tags="special"):
    return Front(FAMILIES[name].template, *vocabulary(name, tags), family=name)
