import math
from concurrent.futures import ThreadPoolExecutor

import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = [{"role": "user", "content": "Name a colour."}]
STORY = {"prompt": "Once upon a time", "max_tokens": 6}
EOS = 2


def text_of(server, **body):
    return server.post(TEXT, **STORY | body)["choices"][0]["text"]


def test_a_reply_is_the_same_bit_for_bit_alone_and_under_load(server):
    bodies = [
        {"prompt": f"{number}. " + "The quick brown fox jumps. " * number, "max_tokens": 8, "logprobs": 3}
        | ({"temperature": 0} if number % 2 else {"temperature": 0.9, "top_p": 0.9, "seed": number})
        for number in range(1, 9)
    ]
    with ThreadPoolExecutor(len(bodies)) as pool:
        together = list(pool.map(lambda body: server.post(TEXT, **body)["choices"], bodies))
    assert [server.post(TEXT, **body)["choices"] for body in bodies] == together


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_a_batch_of_id_prompts(server, max_tokens):
    prompts = [list(range(1000, 1040)), [504, EOS, 3575, EOS]]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = server.post(TEXT, **body)
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        logprobs = choice["logprobs"]
        assert choice["index"] == index
        assert {len(column) for column in logprobs.values()} == {len(prompt) + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        for token, value, top, offset in list(zip(*logprobs.values(), strict=True))[1 : len(prompt)]:
            assert top[token] == value < 0
            assert choice["text"][offset:].startswith(token)
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    assert server.post(TEXT, **body)["choices"] == reply["choices"]


def test_a_streamed_echo_comes_first_and_once(server):
    body = STORY | {"echo": True, "temperature": 0, "logprobs": 0}
    whole, choices = server.post(TEXT, **body)["choices"][0], [c["choices"][0] for c in server.stream(TEXT, **body)]
    assert "".join(choice["text"] for choice in choices) == whole["text"] == STORY["prompt"] + text_of(server, top_k=1)
    for name, column in whole["logprobs"].items():
        assert [entry for choice in choices for entry in choice["logprobs"][name]] == column


def test_logprobs_come_from_before_temperature_and_truncation(server):
    def scored(**sampling):
        return server.post(CHAT, messages=ASK, max_tokens=3, logprobs=True, top_logprobs=4, **sampling)["choices"][0]

    greedy = scored(temperature=0)
    for sampling in ({"top_k": 1}, {"temperature": 1e-4}, {"temperature": 1e-30}, {"top_p": 1e-4}, {"min_p": 1}):
        assert scored(**sampling) == greedy
    entries = greedy["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == greedy["message"]["content"]
    for entry in entries:
        top = entry["top_logprobs"]
        assert (top[0]["token"], top[0]["logprob"], len(top)) == (entry["token"], entry["logprob"], 4)
        assert all(-100 < other["logprob"] < 0 for other in top)
        assert sum(math.exp(other["logprob"]) for other in top) < 1


@pytest.mark.parametrize("token", [-1, 49152, 2**70])
def test_ids_outside_the_vocabulary_are_refused_by_name(server, token):
    for name, value in [("prompt", [token]), ("logit_bias", {str(token): 1}), ("stop_token_ids", [token])]:
        response = server.http.post(TEXT, json=STORY | {name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_the_most_extreme_accepted_values_get_a_reply_and_disturb_nobody(server):
    alone = text_of(server, temperature=0)
    extremes = [
        {"temperature": 100, "top_k": 2**80, "seed": -(2**80)},
        {"temperature": 1e-5, "repetition_penalty": 0.01, "logit_bias": {"49151": 100}},
        {"top_p": 1e-300, "min_p": 1e-300, "repetition_penalty": 100, "frequency_penalty": -2, "presence_penalty": 2},
    ]
    with ThreadPoolExecutor(4) as pool:
        *others, beside = pool.map(lambda body: text_of(server, **body, ignore_eos=True), [*extremes, {"top_k": 1}])
    assert beside == alone
    assert all(others)


def test_eos_and_stop_ids_end_a_reply_and_ignore_eos_spares_only_eos(server):
    def ending(token, **body):
        reply = server.post(TEXT, **STORY, logit_bias={token: 100}, **body)
        return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    assert ending(EOS) == ("", "stop", 1)
    assert ending(EOS, ignore_eos=True) == ("", "length", 6)
    assert ending(EOS, ignore_eos=True, skip_special_tokens=False) == ("<|im_end|>" * 6, "length", 6)
    assert ending(500, ignore_eos=True, stop_token_ids=[500]) == ("", "stop", 1)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_changes_a_repetitive_reply(server, penalty):
    body = {"prompt": "a b a b", "temperature": 0, "max_tokens": 10}
    assert text_of(server, **body, **{penalty: 2}) != text_of(server, **body)


def test_a_seed_repeats_a_reply_and_no_seed_does_not(server):
    def hot(**seed):
        return text_of(server, temperature=5, ignore_eos=True, **seed)

    assert hot(seed=7) == hot(seed=7) != hot(seed=8)
    assert hot() != hot()


def test_choices_differ_and_share_one_prompt_that_is_counted_once_and_then_cached(server):
    body = {"prompt": list(range(3000, 3070)), "n": 3, "max_tokens": 4, "temperature": 2, "seed": 3, "ignore_eos": True}
    cold, warm = server.post(TEXT, **body), server.post(TEXT, **body)
    assert len({choice["text"] for choice in cold["choices"]}) == 3
    assert (cold["usage"]["prompt_tokens"], cold["usage"]["completion_tokens"]) == (70, 12)
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert 0 < warm["usage"]["prompt_tokens_details"]["cached_tokens"] < 70
    assert warm["choices"] == cold["choices"]
