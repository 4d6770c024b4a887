import re
import subprocess
import uuid
from importlib.metadata import version

import pytest

from tests.e2e.documented import whole
from tests.e2e.live import OCTAVO, wait_until

TEXT = "/v1/completions"


def test_the_command_and_the_route_give_the_installed_version(server):
    assert subprocess.check_output([*OCTAVO, "--version"], text=True) == version("octavo") + "\n"
    assert server.http.get("/version").json() == {"version": version("octavo")}


def test_tokens_make_the_round_trip_without_a_model_name(server):
    text = " café 🦜<|im_end|>"
    reply = whole(server, "tokenize", "/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert (reply["tokens"][-1], reply["token_strs"][-1], reply["max_model_len"]) == (2, "<|im_end|>", 8192)
    assert (
        reply["count"] == len(reply["tokens"]) == server.post(TEXT, prompt=text, max_tokens=0)["usage"]["total_tokens"]
    )
    assert whole(server, "detokenize", "/detokenize", tokens=reply["tokens"]) == {"prompt": text}


def test_messages_are_tokenized_as_a_chat_would_be(server):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    tokens = server.post("/tokenize", messages=messages)["tokens"]
    assert server.post("/detokenize", tokens=tokens)["prompt"] == (
        "<|im_start|>system\na<|im_end|>\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_text_longer_than_the_context_can_be_tokenized(server):
    assert server.post("/tokenize", prompt=" a" * 9000)["count"] == 9000


def test_the_tokenizers_info_has_what_evaluation_harnesses_read(server):
    info = server.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["vocab_size"]) == ("<|im_start|>", "<|im_end|>", 49152)
    assert "add_generation_prompt" in info["chat_template"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "either 'prompt' or 'messages'"),
        ("/tokenize", {"prompt": "a", "model": "another"}, 404, "another"),
        ("/detokenize", {"tokens": [49151, 49152]}, 400, "id 49152"),
        ("/detokenize", {"tokens": [0, -1]}, 400, "id -1"),
        ("/detokenize", {"tokens": [0] * (2**17 + 1)}, 400, "at most 131072"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(server, path, body, status, cause):
    response = server.http.post(path, json=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_a_reset_makes_the_next_prompt_cold(server):
    def cached():
        usage = server.post(TEXT, prompt=list(range(100, 140)), max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    held = server.stats()["cached_blocks"]
    assert whole(server, "reset_cache", "/v1/cache/reset")["dropped_blocks"] == held > 0
    assert server.stats()["cached_blocks"] == cached() == 0


def logged(server, response):
    request_id = response.headers["x-request-id"]
    [event] = wait_until(lambda: [e for e in server.events("request") if e["request_id"] == request_id], "the log")
    return event


@pytest.mark.parametrize("stream", [False, True])
def test_a_callers_id_comes_back_and_is_logged_without_the_prompt(server, stream):
    own = str(uuid.uuid4())
    body = {"prompt": "Swordfish", "max_tokens": 2, "ignore_eos": True, "stream": stream}
    event = logged(server, server.http.post(TEXT, json=body, headers={"x-request-id": own}))
    assert (event["request_id"], event["status"], event["completion_tokens"]) == (own, 200, 2)
    assert "Swordfish" not in "".join(server.lines)


@pytest.mark.parametrize("own", [b"", b"<script>", b'a" status=200', b"caf\xe9\x9b", b"a" * 129])
def test_an_id_that_is_not_plain_is_replaced_even_on_an_error(server, own):
    response = server.http.post("/nowhere", headers={"x-request-id": own})
    assert re.fullmatch("req_[0-9a-f]{32}", response.headers["x-request-id"])
    assert logged(server, response)["status"] == 404
