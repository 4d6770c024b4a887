import pytest

from tests.e2e.live import wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = [{"role": "user", "content": "What is the capital of France?"}]
COUNT = {"prompt": "one two three four five six", "temperature": 0, "max_tokens": 8}


def joined(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def test_the_sdk_gets_the_same_answer_whole_and_through_its_stream_helper(server):
    ask = {"model": server.model, "messages": ASK, "temperature": 0, "max_completion_tokens": 20}
    whole = server.openai.chat.completions.create(**ask)
    with server.openai.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert "<|im_end|>" not in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert streamed.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens


def test_deltas_join_to_the_plain_reply_wherever_a_character_is_cut(server):
    texts = []
    for cut in range(1, 7):
        body = {"prompt": "🦜𠮷" * 6, "temperature": 0, "max_tokens": cut}
        texts.append(server.post(TEXT, **body)["choices"][0]["text"])
        assert joined(server.stream(TEXT, **body)) == texts[-1]
    assert any(text.endswith("\ufffd") for text in texts)
    assert "🦜" in texts[-1]


def test_no_part_of_a_stop_string_leaks_though_it_spans_tokens_and_ends_inside_one(server):
    full = server.post(TEXT, **COUNT, logprobs=0)["choices"][0]
    first, second, third = full["logprobs"]["tokens"][:3]
    stop = first[-1] + second + third[:-1]
    whole = server.post(TEXT, **COUNT, stop=stop)
    assert whole["choices"][0]["text"] == joined(server.stream(TEXT, **COUNT, stop=[stop])) == first[:-1]
    assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == ("stop", 3)


def test_usage_is_streamed_only_when_asked_for(server):
    body = COUNT | {"max_tokens": 2}
    for options in ({}, {"stream_options": {}}, {"stream_options": None}):
        assert all(chunk["choices"] and "usage" not in chunk for chunk in server.stream(TEXT, **body, **options))
    assert server.post(TEXT, **body, stream_options={"include_usage": True})["usage"]["completion_tokens"] == 2
    *chunks, last = server.stream(TEXT, **body, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    continuous = server.stream(TEXT, **body, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert all(chunk["usage"]["completion_tokens"] for chunk in continuous)


def test_each_choice_opens_with_its_role_and_only_its_last_chunk_has_a_finish_reason(server):
    chunks = server.stream(CHAT, messages=ASK, n=3, max_tokens=4, seed=1)
    assert len({chunk["id"] for chunk in chunks}) == 1
    for index in range(3):
        *earlier, last = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert earlier[0]["delta"]["role"] == "assistant"
        assert all(choice["finish_reason"] is None for choice in earlier)
        assert last["finish_reason"] in ("stop", "length")


@pytest.mark.parametrize(
    ("prompt", "count"), [([5] * 9000, "has 9000"), ("word " * 1_000_000, "has at least")], ids=["ids", "text"]
)
def test_an_over_long_prompt_is_refused_before_the_stream_starts(server, prompt, count):
    response = server.http.post(TEXT, json={"prompt": prompt, "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith("This model's maximum context length is 8192 tokens")
    assert count in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_length", [3, 7000], ids=["decoding", "in its prompt"])
def test_a_client_that_leaves_stops_all_its_choices_and_frees_their_blocks(server, stream, prompt_length):
    def launches():
        return sum(server.stats()["attention_launches"].values())

    start = launches()
    server.post(TEXT, prompt=[7], max_tokens=1)
    one_step = launches() - start
    prompts = [[100 + stream] * prompt_length, [200 + stream] * prompt_length]
    with server.open_completion(prompt=prompts, n=2, max_tokens=1000, temperature=5, ignore_eos=True, stream=stream):
        wait_until(lambda: server.stats()["used_blocks"], "the request to start")
    wait_until(lambda: not any(map(server.stats().get, ["used_blocks", "running", "waiting"])), "its blocks")
    assert launches() - start < 500 * one_step
