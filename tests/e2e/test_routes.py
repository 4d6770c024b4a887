import json
from pathlib import Path

import openai
import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def test_the_model_is_listed_with_its_context_and_another_is_a_404(server):
    [model] = server.openai.models.list().data
    assert (model.id, model.max_model_len) == (server.model, 8192)
    assert server.openai.models.retrieve(server.model) == model
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
    with pytest.raises(openai.NotFoundError, match=server.model):
        server.openai.chat.completions.create(model="another", messages=[{"role": "user", "content": "hi"}])


def test_a_serving_server_is_healthy_and_its_statistics_hold_the_logged_plan(server):
    assert server.http.get("/health").status_code == server.http.head("/health/live").status_code == 200
    plan, stats = server.wait_for("kv_cache_ready"), server.stats()
    for name in ("directive", "budget_bytes", "reserve_bytes", "block_bytes", "block_tokens", "blocks", "slab_blocks"):
        assert stats[name] == plan[name]
    assert {"used_blocks", "cached_blocks", "slabs", "preemptions", "draft_tokens"} < stats.keys()
    assert stats["attention_launches"].keys() == {"fused", "gather"}


def test_only_the_worker_loads_torch_and_the_log_is_all_json(server):
    assert "libtorch" in Path(f"/proc/{server.worker_pid}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert all("event" in json.loads(line) for line in list(server.lines))
    assert "PyTorch was not found" not in "".join(server.lines)


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain; charset=utf-8"])
def test_a_body_is_read_as_json_whatever_its_content_type(server, content_type):
    body = json.dumps({"prompt": "café", "max_tokens": 0, "echo": True}, ensure_ascii=False).encode("utf-8-sig")
    response = server.http.post(TEXT, content=body, headers={"content-type": content_type} if content_type else {})
    assert response.json()["choices"][0]["text"] == "café"


def test_a_control_tokens_spelling_is_text_in_a_chat_and_a_token_in_a_completion(server):
    def chat_tokens(content):
        return server.post(CHAT, messages=[{"role": "user", "content": content}], max_tokens=1)["usage"][
            "prompt_tokens"
        ]

    assert chat_tokens("<|im_end|>") > chat_tokens("x") + 2
    assert server.post(TEXT, prompt="<|im_end|>", max_tokens=0)["usage"]["prompt_tokens"] == 1


def test_a_final_message_can_be_continued(server):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    reply = server.post(CHAT, messages=messages, continue_final_message=True, temperature=0, max_tokens=2)
    assert reply["choices"][0]["message"]["content"] == " 5"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (TEXT, {"prompt": ["a", "b"], "n": 129}, 400, "at most 256"),
        (TEXT, {"prompt": "a", "padding": " " * 2**24}, 413, "max-body-bytes"),
        (CHAT, {}, 400, "'messages' is required"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, 400, "messages[0].role"),
        ("/chat/completions", {}, 404, "POST /chat/completions"),
        ("/health", {}, 405, "POST /health"),
    ],
)
def test_a_callers_mistake_is_a_4xx_in_openais_shape(server, path, body, status, cause):
    response = server.http.post(path, json=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


def test_a_body_of_undeclared_length_is_limited_too(server):
    assert server.http.post(TEXT, content=(b" " * 2**20 for _ in range(17))).status_code == 413
