"""One real server of a small random model with recurrent layers."""

import os
import shutil
from pathlib import Path

import pytest

from server.startup.hub import fetch_model
from tests.e2e.live import MODEL, LiveServer
from tests.e2e.streams import CHAT, TEXT, streamed
from tests.e2e.tiny_model import TOKENIZER_SIZE
from tests.engine.families import family_model

# As Qwen's does, it opens a thought in the last header alone.
TEMPLATE = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|im_end|>{% endfor %}[assistant]\n(Let me think.)"
SAMPLED = {"max_tokens": 70, "ignore_eos": True, "temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def server(tmp_path_factory, switches):
    folder = tmp_path_factory.mktemp("recurrent")
    family_model(folder, "qwen3_5", vocab_size=TOKENIZER_SIZE)
    shutil.copy(fetch_model(MODEL, weights=True) / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "sabotage"), os.environ.get("PYTHONPATH")]))
    flags = ["--threads", 1, "--kv-cache-budget", "32MiB"]
    with LiveServer(folder, flags, {"PYTHONPATH": path, "SABOTAGE": str(switches)}) as live:
        yield live


def test_the_log_the_statistics_and_the_metrics_agree_on_the_state(server):
    ready, stats = server.wait_for("kv_cache_ready"), server.stats()
    blocks = stats["state_bytes"] // stats["block_bytes"]
    assert ready["state_bytes"] == stats["state_bytes"] > 3 * 6 * 11 * 37 * 4  # layers, heads, keys, values, float32
    assert f"recurrent state takes {blocks} blocks" in ready["message"]
    (line,) = [x for x in server.http.get("/metrics").text.splitlines() if x.startswith("octavo:kv_cache_state_blocks")]
    assert float(line.split()[-1]) == blocks


def test_a_chats_next_turn_is_mostly_cached_and_says_what_it_would_uncached(server):
    messages = [{"role": "user", "content": "Tell me about the sea. " * 30}]
    first = server.post(CHAT, messages=messages, **SAMPLED)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    warm = server.post(CHAT, messages=messages, **SAMPLED)
    server.post("/v1/cache/reset")
    cold = server.post(CHAT, messages=messages, **SAMPLED)
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (warm, cold)]
    assert cached[0] > first["usage"]["prompt_tokens"] - 64 > cached[1] == 0
    assert warm["choices"] == cold["choices"]


def test_several_choices_cross_a_workers_death_unchanged(server, switches):
    body = SAMPLED | {"prompt": list(range(50, 77)), "n": 3, "logprobs": 1}
    expected = streamed(server, TEXT, body)
    assert len({"".join(expected[choice, "text"]) for choice in range(3)}) == 3
    (switches / "kill-among").write_text("3")
    assert streamed(server, TEXT, body) == expected
    assert (server.wait_for("worker_died")["failed_requests"], server.stats()["used_blocks"]) == (0, 0)
