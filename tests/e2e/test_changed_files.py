"""A real server, over whose folder another model is saved."""

import json
import os
import signal

import pytest
from safetensors.numpy import load_file, save

from tests.e2e.live import LiveServer, is_running, wait_until
from tests.e2e.tiny_model import TOKENIZER_SIZE, write_tiny_model
from tests.engine.families import edit_config
from tests.engine.harness import generate, make_engine

TEXT = "/v1/completions"
ASKED = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 100_000, "ignore_eos": True, "stream": True}


def retrained(folder):
    """The bytes of a file of weights with other values and the same size."""
    return save({name: values[::-1].copy() for name, values in load_file(folder / "model.safetensors").items()})


def logprobs_of(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def fresh_logprobs(folder):
    engine = make_engine(folder, TOKENIZER_SIZE, max_model_len=64)
    [reply] = generate(engine, [(ASKED["prompt"], {"max_tokens": 6, "temperature": 0, "logprobs": 0})])
    return pytest.approx([each.value for each in reply.logprobs], abs=1e-6)


def error_of_a_stream_whose_worker_is_killed(server, pid):
    with server.http.stream("POST", TEXT, json=ENDLESS) as running:
        lines = running.iter_lines()
        next(lines)
        os.kill(pid, signal.SIGKILL)
        return json.loads([line for line in lines if line.startswith("data: {")][-1][6:])["error"]


def test_streams_end_and_the_whole_model_is_loaded_afresh_once_its_files_are_complete(tmp_path):
    weights, new = write_tiny_model(tmp_path) / "model.safetensors", retrained(tmp_path)
    with LiveServer(tmp_path, ["--threads", 1]) as server:
        old = logprobs_of(server.post(TEXT, **ASKED))
        weights.write_bytes(new[: len(new) // 2])
        edit_config(tmp_path, lambda config: config | {"max_position_embeddings": 512})
        (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
        assert logprobs_of(server.post(TEXT, **ASKED)) == old  # a live worker has no more use for its files

        assert error_of_a_stream_whose_worker_is_killed(server, server.worker_pid)["code"] == "model_files_changed"
        assert str(weights) in server.wait_for("model_files_changed")["files"]
        used = server.http.get("/v1/usage").json()["completion_tokens"]
        refused = server.http.post(TEXT, json=ASKED)  # it waits for the attempt, and hears why that failed
        assert refused.status_code == 503 and f"Cannot read the weights in {weights}" in refused.text
        assert [server.http.get(path).status_code for path in ("/health", "/health/live")] == [503, 200]

        weights.write_bytes(new)
        wait_until(lambda: "being loaded afresh" in server.http.get("/health").text, "the next attempt")
        assert logprobs_of(server.post(TEXT, **ASKED)) == fresh_logprobs(tmp_path) != old
        assert server.http.get("/v1/usage").json()["completion_tokens"] == used + 6
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512
        server.post("/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], max_tokens=1)
        [restarts] = [
            line for line in server.http.get("/metrics").text.splitlines() if line.startswith("octavo:worker_r")
        ]
        assert restarts.endswith(" 1.0") and not server.events("worker_restarted") and not server.events("draining")
        successor = server.wait_for("model_reloaded")["worker_pid"]
    assert server.process.returncode == 0 and not is_running(successor)


def test_one_of_several_models_is_planned_and_loaded_afresh(tmp_path):
    (model := tmp_path / "tiny").mkdir()
    (file := tmp_path / "models.toml").write_text(f"[tiny]\nmodel = '{write_tiny_model(model)}'\n")
    with LiveServer(None, ["--models", file, "--threads", 1]) as server:
        old = logprobs_of(server.post(TEXT, **ASKED))
        (tmp_path / "new").write_bytes(retrained(model))
        (tmp_path / "new").replace(model / "model.safetensors")
        edit_config(model, lambda config: config | {"max_position_embeddings": 512})
        error = error_of_a_stream_whose_worker_is_killed(server, server.wait_for("model_ready")["worker_pid"])
        assert error["code"] == "model_files_changed"
        assert logprobs_of(server.post(TEXT, **ASKED)) == fresh_logprobs(model) != old
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512
        assert len(server.events("model_files_changed")) == 1 and not server.events("model_failed")
