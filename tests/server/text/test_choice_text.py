import random

import pytest

from server.text.choice_text import Detokenizer, StopStrings

TEXT = "hi 🦜🧑‍🚀 there,  𠮷野家\n\tnaïve <0x41> ÿĠ"


def detokenize(tokenizer, tokens, skip_special=True, starts_text=True):
    detokenizer = Detokenizer(tokenizer, skip_special, starts_text)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_pieces_join_to_the_text_and_none_holds_half_a_character(tokenizer):
    pieces = detokenize(tokenizer, tokenizer.encode(TEXT, add_special_tokens=True))
    assert "".join(pieces) == TEXT
    assert pieces.count("") > 3


def test_any_run_of_tokens_reads_as_the_tokenizer_itself_decodes_it(byte_level):
    rng = random.Random(0)
    for _ in range(300):
        tokens = [rng.randrange(rng.choice([300, byte_level.size])) for _ in range(12)]
        for skip in (True, False):
            assert "".join(detokenize(byte_level, tokens, skip)) == byte_level.backend.decode(tokens, skip)


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    tokens = sentencepiece.encode("hi", add_special_tokens=False)
    assert "".join(detokenize(sentencepiece, tokens, starts_text=False)) == " hi"


def test_a_tokens_bytes_are_its_own_even_for_part_of_a_character(tokenizer):
    parts = [tokenizer.token_bytes(token) for token in tokenizer.encode("🦜", add_special_tokens=False)]
    assert len(parts) > 1
    assert b"".join(parts).lstrip(b" ") == "🦜".encode()


def test_an_id_that_the_tokenizer_lacks_spells_nothing(tokenizer):
    assert tokenizer.token_bytes(tokenizer.size) == b""


@pytest.mark.parametrize(
    ("stops", "pieces", "passed"),
    [
        (("END",), ["a E", "N", "Ding"], ["a ", "", ""]),
        (("END",), ["a E", "N", "t"], ["a ", "", "ENt"]),
        (("aab",), ["a", "a", "a", "b"], ["", "", "a", ""]),
        (("cd", "bcde"), ["abcdef"], ["a"]),
        (("\n\n",), ["x\n", "y"], ["x", "\ny"]),
    ],
)
def test_only_a_tail_that_could_still_match_is_held_back(stops, pieces, passed):
    assert list(map(StopStrings(stops, include_stop=False).push, pieces)) == passed


def test_text_ends_just_before_the_stop_string_however_it_is_cut():
    rng = random.Random(1)
    for _ in range(2000):
        text, stop = "".join(rng.choices("ab", k=14)), "".join(rng.choices("ab", k=rng.randint(1, 5)))
        include = rng.random() < 0.5
        stops, passed, at = StopStrings((stop,), include), "", 0
        while at < len(text) and not stops.matched:
            width = rng.randint(0, 4)
            passed, at = passed + stops.push(text[at : at + width]), at + width
        before, found, _ = text.partition(stop)
        assert passed + stops.flush() == (before + found if include else before)
