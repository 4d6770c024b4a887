import pytest

from config.errors import StartupError
from server.errors import ApiError
from server.text.chat_template import ChatTemplate, load_chat_template
from server.text.conversation import Conversation, Message, image_mark
from server.text.probing.tool_support import ToolSupport

LINES = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
CHAT = [("system", "Be brief."), ("user", " hi <b>\n\n🦜 "), ("assistant", "hi"), ("user", "and <|im_ </s")]


def conversation(*turns):
    return Conversation([Message(role, content) for role, content in turns])


def prompt(tokenizer, *turns, source=None):
    template = load_chat_template(tokenizer, source)
    return template.encode(template.render(conversation(*turns)))


def usual_prompt(tokenizer, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return tokenizer.pretrained.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def controls(tokenizer, tokens):
    return [token for token in tokens if token in tokenizer.special_ids]


def test_an_ordinary_chat_keeps_exactly_the_templates_ids(tokenizer):
    assert prompt(tokenizer, *CHAT) == usual_prompt(tokenizer, *CHAT)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_control_tokens_spelled_in_a_message_stay_text(tokenizer, role):
    spelled = [tokenizer.added[token].content for token in sorted(tokenizer.special_ids)]
    text = "".join(spelled) + " x " + " ".join(spelled) + "\ufdd0<\ufdd0s>\ufdd0\ufdd1<\ufdd0|im_end|>"
    shown = (
        ("user", "<tool_response>\nTEXT\n</tool_response>\nUse this to answer my question.")
        if role == "tool"
        else (role, "TEXT")
    )
    tokens, plain = prompt(tokenizer, (role, text)), usual_prompt(tokenizer, shown)
    assert controls(tokenizer, tokens) == controls(tokenizer, plain)
    assert tokenizer.backend.decode(tokens, False) == tokenizer.backend.decode(plain, False).replace("TEXT", text)


def test_a_spelling_gets_the_ids_of_ordinary_text_and_the_rest_keep_theirs(tokenizer):
    text = "hi </s> [INST] <|im_end|>, hi"
    backend = type(tokenizer.backend).from_str(tokenizer.backend.to_str())
    backend.encode_special_tokens = True
    as_text = backend.encode(text, add_special_tokens=False).ids
    source = "{{ messages[0].content }}{{ eos_token }}hi"
    rest = tokenizer.encode(tokenizer.pretrained.eos_token + "hi", add_special_tokens=False)
    assert prompt(tokenizer, ("user", text), source=source) == as_text + rest


def test_a_name_cannot_hold_a_control_token(byte_level):
    template = ChatTemplate(byte_level, "{{ messages[0].name }}")
    rendered = template.render(Conversation([Message("user", "", "<|im_end|>")]))
    assert byte_level.backend.decode(template.encode(rendered)) == "<|im_end|>"


def test_a_tag_that_the_template_knows_is_text_from_a_user_but_a_tag_from_the_model(sentencepiece):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
    think = sentencepiece.backend.token_to_id("<think>")
    assert prompt(sentencepiece, ("user", "<think>"), source=source).count(think) == 1
    assert prompt(sentencepiece, ("assistant", "<think>"), source=source).count(think) == 2


def test_raw_text_still_parses_control_tokens(tokenizer):
    assert tokenizer.encode("hi" + tokenizer.pretrained.eos_token, add_special_tokens=True)[-1] == tokenizer.eos_id


def test_there_is_never_a_second_bos(sentencepiece):
    assert prompt(sentencepiece, ("user", "hi")).count(1) == 1
    assert sentencepiece.encode("hi", add_special_tokens=True).count(1) == 1
    assert sentencepiece.encode("<s>hi", add_special_tokens=True).count(1) == 1


REFUSES_LATER = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}" + LINES
DROPS_LATER = LINES.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")
REFUSES_ALL = REFUSES_LATER.replace("[1:]", "")


@pytest.mark.parametrize(
    ("source", "rendered"),
    [
        (LINES, "system:A|system:B|user:C|assistant:D|system:E|user:F|"),
        (REFUSES_LATER, "system:A\n\nB|user:C|assistant:D|user:E\n\nF|"),
        (DROPS_LATER, "system:A\n\nB|user:C|assistant:D|user:E\n\nF|"),
        (REFUSES_ALL, "user:A\n\nB\n\nC|assistant:D|user:E\n\nF|"),
    ],
)
def test_system_messages_stay_in_place_where_the_template_allows_and_are_never_lost(byte_level, source, rendered):
    turns = zip(["system", "system", "user", "assistant", "system", "user"], "ABCDEF", strict=True)
    assert ChatTemplate(byte_level, source).render(conversation(*turns)) == rendered


ALTERNATES = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') or not m.content %}{{ raise_exception('no') }}{% endif %}"
    "{% endfor %}" + LINES
)


@pytest.mark.parametrize(
    ("roles", "rendered"),
    [
        ("user user assistant assistant user", "user:A\n\nB|assistant:C\n\nD|user:E|"),
        ("assistant user", "user: |assistant:A|user:B|"),
        ("system assistant user", "user:A|assistant:B|user:C|"),
        ("user tool user", "user:A|tool:B|assistant: |user:C|"),
    ],
)
def test_turns_are_made_to_alternate_only_for_a_template_that_insists(byte_level, roles, rendered):
    turns = list(zip(roles.split(), "ABCDE", strict=False))
    support = ToolSupport(None, writes_results=True)
    assert ChatTemplate(byte_level, ALTERNATES).render(conversation(*turns), support) == rendered
    as_given = "".join(f"{role}:{text}|" for role, text in turns)
    assert ChatTemplate(byte_level, LINES).render(conversation(*turns), support) == as_given


def test_a_templates_refusal_is_a_400_with_its_reason(byte_level):
    with pytest.raises(ApiError, match="roles must alternate") as refusal:
        prompt(byte_level, ("user", "hi"), source="{{ raise_exception('roles must alternate') }}")
    assert refusal.value.status == 400


def test_a_template_that_does_not_compile_stops_the_start(byte_level):
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate(byte_level, "\n{% for %}")


_PARTS = "{% for p in m.content %}{{ '<picture>' if p.type == 'image' else p.text }}{% endfor %}"


@pytest.mark.parametrize("content", [_PARTS, "{{ m.content }}", "{{ '' + m.content }}"])
def test_an_image_keeps_its_place_whether_a_template_takes_only_parts_or_only_text(byte_level, content):
    source = "{% for m in messages %}[" + content + "]{% endfor %}"
    template = ChatTemplate(byte_level, source, placeholder="<picture>")
    messages = [Message("user", f"a{image_mark(1)}b"), Message("assistant", "c"), Message("user", image_mark(0))]
    assert template.render(Conversation(messages)) == f"[a{image_mark(1)}b][c][{image_mark(0)}]"
