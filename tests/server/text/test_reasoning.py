import random

import pytest

from config.errors import StartupError
from tests.server.fronts import ASK, FOREIGN, Front, byte_tokenizer, front, tools
from tests.server.text.tool_calls import NOW, parsed

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}
every_vocabulary = pytest.mark.parametrize("tags", ["special", "added", "text"])


@every_vocabulary
def test_thinking_goes_into_its_own_field_whoever_opens_it(tags):
    model = front("hermes", tags)
    assert model.outcome("<think>\na\n\nb\n</think>\n\nc\n")[:2] == ("a\n\nb", "c\n")
    assert model.outcome("a</think>c", **THINKING)[:2] == ("a", "c")
    assert model.outcome("a </thi", finish="length", **THINKING) == ("a </thi", "", [], "length")
    assert model.outcome(" c <think>a</think>")[:2] == (None, " c <think>a</think>")


def test_a_call_is_not_looked_for_inside_thinking():
    call = NOW["hermes"][0]
    assert front("hermes").outcome(f"{call}</think>{call}", tools=tools(), **THINKING)[:3] == (
        call,
        None,
        [("now", "{}")],
    )


def test_a_continued_message_goes_on_thinking_only_if_it_left_off_there():
    def continued(content):
        messages = [*ASK, {"role": "assistant", "content": content}]
        return front("hermes").outcome("a</think>b", messages=messages, continue_final_message=True)[:2]

    assert continued("<think>so") == ("a", "b")
    assert continued("<think>so</think>and") == (None, "ab")


def test_usage_counts_the_tokens_of_thinking_with_its_tags():
    usage = front("hermes").reply("<think>abc</think>de")["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (7, {"reasoning_tokens": 5})


@every_vocabulary
def test_a_grammar_applies_once_thinking_ends(tags):
    replies = ["yes", "hm</think>\n\nyes", "<think>hm</think>yes", "hm</think>maybe", "hm</think>hm</think>yes", "hm"]

    def allowed(**body):
        return [text for text in replies if front("hermes", tags).allows(text, **YES_OR_NO, **body)]

    assert allowed() == ["yes", "<think>hm</think>yes"]
    assert [text for text in allowed(**THINKING) if not text.startswith("<think>")] == ["hm</think>\n\nyes"]
    assert allowed(reasoning_effort="none") == ["yes"]
    assert front("hermes", tags).allows(f"hm</think>\n{NOW['hermes'][0]}", tools=tools(True), **THINKING)


def test_kwargs_and_effort_reach_the_template_and_kwargs_win():
    prompt = front("hermes").prompt
    assert prompt(reasoning_effort="high", chat_template_kwargs={"note": "N"}).startswith("Nhigh")
    assert prompt(reasoning_effort="low").endswith("<think>\n")
    assert prompt(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}).endswith("</think>\n")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_in_the_history_is_accepted_under_either_name(field):
    assert "<think>why</think>so" in front("hermes").prompt(
        messages=[{"role": "assistant", "content": "so", field: "why"}]
    )


RESPONSE_TEMPLATE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|mused|>"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}
TEMPLATED = '<|muse|>a<|mused|> b <run weather>{"city": "é"}</run><run now>{}</run>'


@pytest.fixture(scope="module")
def templated():
    tokenizer = byte_tokenizer(["<|muse|>", "<|mused|>", "</run>"], response_template=RESPONSE_TEMPLATE)
    return Front(FOREIGN.replace("<think>\n", "<|muse|>"), tokenizer)


def test_a_models_response_template_reads_a_format_that_we_do_not_know(templated):
    expected = ("a", "b", [("weather", '{"city": "é"}'), ("now", "{}")], "tool_calls")
    assert templated.outcome(TEMPLATED, tools=tools()) == expected
    assert templated.outcome(TEMPLATED.removeprefix("<|muse|>"), tools=tools(), **THINKING) == expected
    assert templated.outcome(TEMPLATED[:35], finish="length", tools=tools()) == ("a", "b ", [], "length")


def test_what_a_response_template_cannot_read_is_given_as_text(templated):
    text = "b <run now>{oops</run> c"
    assert templated.outcome(text, tools=tools()) == (None, text, [], "stop")


def test_a_response_template_gives_the_same_result_however_the_text_is_split(templated):
    rng, syntax = random.Random(0), templated.prepare(tools=tools()).prompts[0].syntax
    for _ in range(100):
        at, edge = rng.choices(range(len(TEMPLATED)), k=2)
        text = TEMPLATED[:at] + TEMPLATED[at + rng.randrange(3) :]
        assert parsed(syntax, text) == parsed(syntax, [text[:edge], text[edge:]]) == parsed(syntax, [text])


def test_a_model_with_a_response_template_can_still_be_made_to_call(templated):
    body, said = {"tools": tools(), "tool_choice": "required"}, "<|muse|>a<|mused|>" + NOW["built-in"][0]
    assert templated.allows(said, **body)
    assert templated.outcome(said, **body) == ("a", None, [("now", "{}")], "tool_calls")


def test_a_broken_response_template_stops_the_start():
    with pytest.raises(StartupError, match="response_template"):
        Front(FOREIGN, byte_tokenizer(response_template={"fields": 3}))
