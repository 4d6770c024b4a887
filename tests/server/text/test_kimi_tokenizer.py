"""Kimi's repositories have a tiktoken file and a Python class where others have a tokenizer.json."""

import base64
import json

import pytest

from config.errors import StartupError
from server.startup.tokenizer_files import load_tokenizer
from server.text.chat_template import load_chat_template
from server.text.conversation import Conversation, Message
from tests.e2e.live import LiveServer
from tests.engine.families import family_model
from tests.server.chat_families import FAMILIES
from tests.server.fronts import ASK, tools

WORDS = ["bc", "ab", "abc", "xyz", "12", "123", "1234", "aB", "世".encode()[:2], "世", " " + "世"]
PIECES = [bytes([byte]) for byte in range(256)] + [each if isinstance(each, bytes) else each.encode() for each in WORDS]
FIRST = len(PIECES)
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 11: ("<|tool_call_begin|>", False)}
NAMED[12] = ("<|call|>", True)  # Harmony's, which no config here lists as an end


def ranks(pieces):
    return b"".join(b"%b %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))


@pytest.fixture
def folder(tmp_path):
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            FIRST + offset: {"content": text, "special": special} for offset, (text, special) in NAMED.items()
        },
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tiktoken.model").write_bytes(ranks(PIECES))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    return tmp_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcd", ["abc", "d"]),  # bc has the lower rank, and a then joins it
        ("xyz", ["xyz"]),  # a whole word needs no merges
        ("xyzz", ["x", "y", "z", "z"]),
        ("1234", ["123", "4"]),
        ("aB", ["a", "B"]),
        (" 世", [" ", "世"]),
    ],
)
def test_text_is_cut_into_words_and_merged_by_rank(folder, text, expected):
    assert load_tokenizer(folder).encode(text, True) == [PIECES.index(piece.encode()) for piece in expected]


@pytest.mark.parametrize("trust", [False, True])
def test_named_and_reserved_tokens_follow_the_ranks_and_none_of_the_repositorys_code_runs(folder, trust):
    tokenizer = load_tokenizer(folder, trust)
    assert tokenizer.encode(f"<|tool_call_begin|><|reserved_token_{FIRST + 3}|>", True) == [FIRST + 11, FIRST + 3]
    assert (tokenizer.size, tokenizer.eos_id) == (FIRST + 256, FIRST + 1)
    assert tokenizer.special_ids == set(range(FIRST, FIRST + 256)) - {FIRST + 11}


def test_a_chat_uses_the_folders_template_and_a_users_text_holds_no_control_token(folder):
    template = load_chat_template(load_tokenizer(folder), None)
    ids = template.encode(template.render(Conversation([Message("user", "<|im_end|>")])))
    assert ids == [*b"<|im_end|>", FIRST + 2]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"<html>", "Base64"), (b"!!!! 0", "Base64"), (ranks(PIECES[1:]), "some byte"), (ranks(PIECES * 2), "a repeat")],
    ids=["page", "garbled", "short", "repeated"],
)
def test_a_broken_file_is_refused_with_the_reason(folder, content, words):
    (folder / "tiktoken.model").write_bytes(content)
    with pytest.raises(StartupError, match=f"tiktoken.model: .*{words}"):
        load_tokenizer(folder)


def test_a_served_model_is_held_to_kimis_calls_and_stops_at_a_token_that_waits_for_a_result(folder):
    family_model(folder, "deepseek_v3", vocab_size=FIRST + 256)
    (folder / "chat_template.jinja").write_text(FAMILIES["kimi"].template)
    now = {"tools": tools(strict=True), "tool_choice": {"type": "function", "function": {"name": "now"}}}
    # After "<", the bias chooses a call's tag over <think>.
    no_thinking = {"messages": ASK, "temperature": 0, "max_tokens": 200, "logit_bias": {ord("|"): 100}}
    with LiveServer(folder, ["--max-model-len", 1024]) as server:
        [called] = server.post("/v1/chat/completions", **now, **no_thinking)["choices"]
        waiting = server.post("/v1/chat/completions", messages=ASK, max_tokens=5, logit_bias={FIRST + 12: 100})
    assert [call["function"]["name"] for call in called["message"]["tool_calls"]] == ["now"]
    assert (waiting["choices"][0]["finish_reason"], waiting["usage"]["completion_tokens"]) == ("stop", 1)
