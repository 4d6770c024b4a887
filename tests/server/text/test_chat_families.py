"""Each family's thinking, text and calls, read and enforced from nothing but its template."""

import json
import random

import jsonschema
import pytest

from tests.server.chat_families import ARGUMENTS, FAMILIES, family_front
from tests.server.fronts import ASK, WEATHER, tools
from tests.server.text.tool_calls import loop, parsed, wander

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
CALLS = [("weather", ARGUMENTS), ("now", {})]
every_family = pytest.mark.parametrize("name", FAMILIES)
every_vocabulary = pytest.mark.parametrize("tags", ["special", "added", "text"])


def outcome(model, said, **body):
    reasoning, text, calls, finish = model.outcome(said, **THINKING, **body)
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls], finish


def busy(family):
    return family.thought % "Hm." + family.remark % "Let me see." + (family.both or family.weather)


@every_family
@every_vocabulary
def test_thinking_text_and_calls_come_apart(name, tags):
    family, model = FAMILIES[name], family_front(name, tags)
    assert outcome(model, family.thought % "a\n\nb" + family.answer % "c <d>") == ("a\n\nb", "c <d>", [], "stop")
    assert outcome(model, family.thought % "a" + family.now, tools=tools()) == ("a", None, CALLS[1:], "tool_calls")
    calls = CALLS if family.both else CALLS[:1]
    assert outcome(model, busy(family), tools=tools()) == ("Hm.", "Let me see.", calls, "tool_calls")


@every_family
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_the_result_is_the_same_however_the_text_is_split(name):
    family, rng = FAMILIES[name], random.Random(name)
    syntax = family_front(name).prepare(tools=tools(), **THINKING).prompts[0].syntax
    noise = [*family.tags.split(), *"{}[]()\"'\\,:<; \n", "text", "weather", family.now]
    whole = 0
    for _ in range(200):
        text = busy(family)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(noise) + text[at + rng.choice([0, 1, 5, 500]) :]
        cut = rng.random() < 0.3
        expected = parsed(syntax, [text], cut)
        edges = sorted(rng.choices(range(len(text) + 1), k=12))
        pieces = [text[start:end] for start, end in zip([0, *edges], [*edges, len(text)], strict=True)]
        assert parsed(syntax, pieces, cut) == parsed(syntax, text, cut) == expected, text
        whole += bool(expected[2])
    assert 60 < whole < 200


@every_family
def test_a_reply_cut_off_after_any_token_is_a_start_of_the_whole_one(name):
    model = family_front(name)
    syntax = model.prepare(tools=tools(), **THINKING).prompts[0].syntax
    tokens = model.tokenizer.encode(busy(FAMILIES[name]), False)
    _, _, whole = parsed(syntax, [busy(FAMILIES[name])])
    for length in range(len(tokens)):
        said = b"".join(map(model.tokenizer.token_bytes, tokens[:length])).decode(errors="ignore")
        reasoning, text, calls = parsed(syntax, [said], cut=True)
        assert all(full[0] == call[0] and full[1].startswith(call[1]) for full, call in zip(whole, calls, strict=False))
        assert not any(tag in reasoning + text for tag in FAMILIES[name].tags.split() if tag.startswith("<")), said
        assert not calls or (reasoning, text) == ("Hm.", "Let me see.")


@every_family
@every_vocabulary
def test_tool_choice_is_enforced_after_the_thinking(name, tags):
    family, model = FAMILIES[name], family_front(name, tags)
    replies = {
        "text": family.answer % "Hello",
        "json": family.answer % '{"a": 1}',
        "now": family.now,
        "weather": family.weather,
        "remark": family.remark % "Well." + family.now,
        "unknown": family.now.replace("now", "won"),
        "misfit": family.weather.replace("2", "0"),
    } | ({"both": family.both} if family.both else {})

    def allowed(strict=False, **body):
        body |= THINKING | {"tools": tools(strict)}
        return {kind for kind, text in replies.items() if model.allows(family.thought % "Hm." + text, **body)}

    one, several = {"now", "weather"}, replies.keys() & {"both"}
    assert allowed(tool_choice="required") == one | several
    assert allowed(tool_choice="required", parallel_tool_calls=False) == one
    assert allowed(tool_choice={"type": "function", "function": {"name": "now"}}) == {"now"}
    assert allowed(tool_choice="none") == {"text", "json"}
    assert allowed(strict=True) == {"text", "json", "remark"} | one | several
    assert allowed(response_format={"type": "json_object"}) == {"json"} | one | several


@every_family
def test_structured_output_follows_the_thinking_and_comes_back_without_tags(name):
    family, model = FAMILIES[name], family_front(name)
    body = {"structured_outputs": {"choice": ["yes", "no"]}}
    said = family.thought % "maybe" + family.answer % "yes"
    assert model.allows(said, **body, **THINKING)
    assert not model.allows(said.replace("yes", "maybe"), **body, **THINKING)
    assert outcome(model, said, **body) == ("maybe", "yes", [], "stop")


@every_family
@every_vocabulary
def test_all_that_a_strict_grammar_allows_is_read_as_calls_that_fit_their_schemas(name, tags):
    model, rng = family_front(name, tags), random.Random(name + tags)
    body = {"tools": tools(strict=True), "tool_choice": "required", **THINKING}
    endings = [*FAMILIES[name].tags.split(), "</｜DSML｜parameter>", "</think>"]
    names = set()
    for _ in range(10):
        _, content, calls, finish = model.outcome(wander(model, rng, endings, **body), **body)
        assert (content, finish) == (None, "tool_calls")
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), WEATHER if called == "weather" else {"const": {}})
            names.add(called)
    assert names == {"weather", "now"}


@every_family
def test_a_history_shows_tools_calls_and_results_in_the_models_own_format(name):
    family, model = FAMILIES[name], family_front(name)
    messages = loop(content="Let me see.", reasoning="Hm.")
    prompt = model.prompt(messages=messages, tools=tools(), **THINKING)
    places = [prompt.index(text) for text in ("Gives the weather.", "Let me see.", "Oslo", "Cold", "Warm")]
    assert places == sorted(places) and prompt.count("Rome") == 1
    called = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    turn = prompt.partition("Let me see.")[2].partition("Cold")[0]
    if name == "gemma4":  # the text has joined the thinking
        turn = turn.partition("<channel|>")[2]
    said = family.thought % "" + family.remark.partition("%s")[0] + turn
    assert outcome(model, said, tools=tools())[2] == (called if family.both else called[:1])


@every_family
@pytest.mark.parametrize("tags", ["special", "added"])
def test_a_familys_tags_stay_text_in_questions_tools_arguments_and_results(name, tags):
    family, model = FAMILIES[name], family_front(name, tags)

    def control_tokens(text):
        messages = [{"role": "user", "content": text}, *loop(json.dumps({"city": text}), result=text)[1:]]
        tokens = model.prepare(messages=messages, tools=tools(description=text)).prompts[0].tokens
        return [token for token in tokens if token in model.tokenizer.added]

    assert control_tokens(f"{family.tags} {family.ends}") == control_tokens("x")


@pytest.mark.parametrize("name", ["gemma4", "glm", "kimi", "deepseek_v4"])
def test_a_call_in_thinking_that_is_never_closed_is_a_call(name):
    family, model = FAMILIES[name], family_front(name)
    said = family.thought.partition("%s")[0] + "Hm." + family.both
    assert outcome(model, said, tools=tools()) == ("Hm.", None, CALLS, "tool_calls")
    assert outcome(model, said, tools=tools(), finish="length")[2:] == ([], "length")


def test_kimis_calls_and_results_get_the_ids_that_it_writes_itself():
    prompt = family_front("kimi").prompt(messages=loop() + loop()[1:], tools=tools())
    for number, result in enumerate(["Cold", "Warm"] * 2):
        assert f"<|tool_call_begin|>functions.weather:{number}<" in prompt
        assert f"Return of functions.weather:{number}\n{result}" in prompt


def test_a_template_that_lists_no_tools_gets_them_with_an_example_that_the_model_is_held_to():
    family, model = FAMILIES["deepseek-v3.1"], family_front("deepseek-v3.1")
    assert "<｜tool▁call▁begin｜>the tool's name<｜tool▁sep｜>{" in model.prompt(tools=tools())
    assert model.allows(family.now, tools=tools())
    assert not model.allows(family.now.replace("now", "won"), tools=tools())


@pytest.mark.parametrize(("name", "sign"), [("deepseek-v3.1", "<think>"), ("granite3", "<response>")])
def test_thinking_is_switched_by_the_variable_that_the_template_heeds(name, sign):
    prompt = family_front(name).prompt
    assert sign in prompt(**THINKING) and sign in prompt(reasoning_effort="low")
    assert sign not in prompt() + prompt(reasoning_effort="low", chat_template_kwargs={"thinking": False})


def test_granites_answer_loses_the_tags_around_it():
    said = "<think>a</think><response>b</response>"
    assert outcome(family_front("granite3"), said) == ("a", "b", [], "stop")


def test_gemmas_prompt_after_a_result_stays_in_the_models_turn_though_it_spoke_before_calling():
    prompt = family_front("gemma4").prompt(messages=loop(content="Let me see."), tools=tools())
    assert prompt.endswith("<tool_response|>") and "<|channel>thought\nLet me see.\n<channel|>" in prompt


def test_what_gemma_said_before_an_earlier_call_does_not_end_the_turn_that_holds_its_answer():
    model, answer = family_front("gemma4"), {"role": "assistant", "content": "It is cold."}
    answered = model.prompt(messages=[*loop(content="Let me see."), answer, *ASK], tools=tools())
    assert "Let me see.<turn|>" not in answered and "It is cold.<turn|>" in answered
    assert "Let me see.<turn|>" in model.prompt(messages=[*loop(content="Let me see."), *ASK], tools=tools())


def test_glm_may_start_a_required_call_on_a_new_line_after_thinking_that_the_prompt_closed():
    body = {"tools": tools(), "tool_choice": "required", "reasoning_effort": "none"}
    allowed = [family_front("glm").allows(lead + FAMILIES["glm"].now, **body) for lead in ("", "\n", "\n\n")]
    assert allowed == [True, True, False]


@pytest.mark.parametrize(
    ("effort", "shown"), [(None, "medium"), ("none", "low"), ("minimal", "low"), ("high", "high"), ("xhigh", "high")]
)
def test_harmony_gets_the_nearest_effort_that_it_knows(effort, shown):
    assert f"Reasoning: {shown}<" in family_front("harmony").prompt(reasoning_effort=effort)


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("<|channel|>final <|constrain|>json<|message|>{}", (None, "{}", [])),
        ("<|channel|>analysis to=functions.now code<|message|>{}", (None, None, CALLS[1:])),
        ("<|channel|>commentary to=functions.now<|channel|>commentary<|message|>{}", (None, None, CALLS[1:])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("<|channel|>final<|message|>Write to=functions.now", (None, "Write to=functions.now", [])),
        (FAMILIES["harmony"].thought * 2 % ("a", "b") + "<|channel|>final<|message|>c", ("ab", "c", [])),
        ("No header", (None, "No header", [])),
    ],
)
def test_harmonys_headers_are_read_in_all_their_forms(said, expected):
    assert outcome(family_front("harmony"), said, tools=tools())[:3] == expected


def test_a_begun_harmony_answer_goes_on_without_a_header():
    body = {"messages": [*ASK, {"role": "assistant", "content": "It is"}], "continue_final_message": True}
    model = family_front("harmony")
    assert model.prompt(**body).endswith("<|channel|>final<|message|>It is")
    assert model.allows(" cold.", tools=tools(True), **body)
    assert model.outcome(" cold.", finish="length", **body) == (None, " cold.", [], "length")


def test_deepseek_v4_is_given_a_template_that_keeps_thinking_only_where_the_model_needs_it():
    model = family_front("deepseek_v4")
    answer = {"role": "assistant", "content": "A", "reasoning": "R"}
    messages = [{"role": "system", "content": "S"}, *ASK, answer, *ASK, *ASK]
    assert model.prompt(messages=messages, **THINKING) == (
        "S<｜User｜>hi<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>hi\n\nhi<｜Assistant｜><think>"
    )
    assert "<think>R</think>A" in model.prompt(messages=messages, tools=tools(), **THINKING)
    assert model.prompt(messages=loop(), tools=tools()).endswith(
        "<｜User｜><tool_result>Cold</tool_result>\n\n<tool_result>Warm</tool_result><｜Assistant｜></think>"
    )
