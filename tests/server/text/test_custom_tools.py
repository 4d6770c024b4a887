"""A custom tool's plain input and its grammar, in every format of calls."""

import pytest

from server.errors import ApiError
from server.text.formats.arguments import dump
from server.text.parsing.delta_builder import InputReader
from tests.server.chat_families import FAMILIES, family_front
from tests.server.fronts import ASK, TEMPLATES, front

EDIT = r"""
// One "edit": a name, and lines to add.
start: "BEGIN" LF name line+ "END" LF?
name: "file \"" /[\w.]+/ "\"" LF
line: "+" /(.+)/ LF | TAB "a".."c" NL
TAB: "\t"
%import common.LF
%import common.NEWLINE -> NL
"""
GOOD = 'BEGIN\nfile "a.py"\n+print("é\\n", 1 < 2) # 🦜\n\tb\nEND'
FRONTS = [*((front, name) for name in TEMPLATES), *((family_front, name) for name in FAMILIES)]


def asking(syntax="lark", definition=EDIT):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    tools = [{"type": "custom", "custom": {"name": "edit", "format": grammar}}, {"function": {"name": "now"}}]
    return {"tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "edit"}}}


def written(model, text):
    format = model.template.tool_support(constrained=True).format
    thinking = model.prepare(**asking()).prompts[0].syntax.layout.thinking
    lead = thinking.closer if thinking and thinking.opened else ""
    if quote := getattr(format.arguments, "quote", ""):
        return lead + format.write([("edit", {})]).replace("{}", f"{{input:{quote}{text}{quote}}}")
    return lead + format.write([("edit", {"input": text})])


@pytest.mark.parametrize(("make", "name"), FRONTS, ids=[name for _, name in FRONTS])
@pytest.mark.parametrize("text", [GOOD, GOOD + "\n"], ids=["bare", "with a last line end"])
def test_the_grammar_holds_the_input_and_the_caller_gets_it_as_plain_text(make, name, text):
    model = make(name)
    assert model.allows(written(model, text), **asking())
    for wrong in (text.replace("+", "-"), text.replace("\tb", "\td"), text.replace('"a.py"', "a.py"), text[:-4]):
        assert not model.allows(written(model, wrong), **asking())
    [choice] = model.reply(written(model, text), **asking())["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["type"], call["custom"], choice["finish_reason"]) == (
        "custom",
        {"name": "edit", "input": text},
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r'\d+ "\S*"', '12 "a\\b"', '12 "a b"'),
        (r"(?s)a.b", "a\nb", "ab"),
        (r"a.b", 'a"b', "a\nb"),
        (r"[^a]/\\", "\t/\\", "a/\\"),
    ],
)
def test_a_regular_expression_is_of_the_text_and_not_of_its_json(pattern, good, bad):
    model, body = front("hermes"), asking("regex", pattern)
    assert model.allows(written(model, good), **body) and not model.allows(written(model, bad), **body)


def test_a_grammar_that_recurses_keeps_its_rules():
    nested = '?start: list\nlist: "(" (word | list)* ")" -> nested\nword: /"\\w+"/'
    model, body = front("hermes"), asking(definition=nested)
    assert model.allows(written(model, '(("a")"b")'), **body) and not model.allows(written(model, '(("a")'), **body)


def test_the_model_is_shown_the_grammar_and_its_earlier_calls():
    call = {"id": "c", "type": "custom", "custom": {"name": "edit", "input": GOOD}}
    history = [
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
    ]
    prompt = front("hermes").prompt(messages=history, **asking())
    assert "%import common.LF" in prompt and dump({"input": GOOD}) in prompt


def test_a_broken_grammar_is_refused_with_its_tools_name():
    with pytest.raises(ApiError, match=r"Tool 'edit'.*missing") as caught:
        front("hermes").prepare(**asking(definition="start: missing"))
    assert (caught.value.status, caught.value.param) == (400, "tools")


def test_the_input_comes_out_the_same_wherever_its_json_is_split():
    arguments = r'{ "input" : "a\"\\\n\u00e9\ud83e\udd9c}" }'
    for size in range(1, len(arguments)):
        reader = InputReader()
        pieces = [reader.push(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        assert "".join(pieces) == 'a"\\\né🦜}'
