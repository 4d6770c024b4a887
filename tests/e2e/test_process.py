"""Starting, stopping and dying, and the settings that need a server of their own. All on a tiny random model."""

import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e.live import OCTAVO, PATIENCE, LiveServer, clean_environment, is_running, wait_until
from tests.e2e.tiny_model import CONTEXT, TOKENIZER_SIZE

TEXT = "/v1/completions"
ENDLESS = {"prompt": [5], "max_tokens": CONTEXT, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(tiny, tmp_path_factory):
    """Runs one sequence at a time, in a folder that holds somebody's own modules."""
    folder = tmp_path_factory.mktemp("cwd")
    for name in ("config", "server", "engine", "cache"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    flags = ["--max-num-seqs", 1, "--max-waiting-requests", 1, "--served-model-name", "tiny"]
    with LiveServer(tiny, [*flags, "--override-generation-config", '{"temperature": 2}'], cwd=folder) as server:
        yield server


def test_a_field_left_out_follows_the_operator_then_the_model_and_the_log_says_so(narrow):
    def texts(**body):
        return {narrow.post(TEXT, model="tiny", prompt=[5], seed=seed, **body)["choices"][0]["text"] for seed in (1, 2)}

    logged = narrow.wait_for("sampling_defaults")
    assert (logged["temperature"], logged["top_k"], logged["top_p"]) == (2, 1, 1)
    assert texts() == texts(temperature=0)
    assert texts(top_k=0) == texts(top_k=0, temperature=2) != texts(top_k=0, temperature=0.5)


@pytest.mark.parametrize("eos", [2, 300, 400])
def test_every_eos_id_stops_a_reply_unless_ignored(narrow, eos):
    body = {"prompt": [5], "max_tokens": 3, "logit_bias": {eos: 100}}
    assert narrow.post(TEXT, **body)["usage"]["completion_tokens"] == 1
    assert narrow.post(TEXT, **body, ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_ids_beyond_the_tokenizer_are_never_sampled(narrow):
    bias = dict.fromkeys(range(TOKENIZER_SIZE, TOKENIZER_SIZE + 128), 100)
    reply = narrow.post(TEXT, prompt=[5], logit_bias=bias, logprobs=0, top_k=0, seed=1, ignore_eos=True)
    assert [bool(token) for token in reply["choices"][0]["logprobs"]["tokens"]] == [True] * 16


def test_chat_without_a_template_says_how_to_supply_one(narrow):
    response = narrow.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "hi"}]})
    assert response.status_code == 400
    assert "--chat-template" in response.json()["error"]["message"]


def test_a_supplied_template_is_used_and_a_reply_is_clamped_to_the_context(tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text("<|im_start|>{{ messages[0].content }}<|im_end|>")
    with LiveServer(tiny, ["--chat-template", tmp_path / "chat.jinja", "--max-model-len", 12]) as server:
        messages = [{"role": "user", "content": "hi"}]
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=32000, ignore_eos=True)
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 9)
        assert reply["choices"][0]["finish_reason"] == "length"
        for length, max_tokens, status in [(11, 1, 200), (12, 1, 400), (12, 0, 200), (13, 0, 400)]:
            assert server.http.post(TEXT, json={"prompt": [5] * length, "max_tokens": max_tokens}).status_code == status


def test_a_full_queue_is_a_429_until_a_queued_client_leaves(narrow):
    with narrow.http.stream("POST", TEXT, json=ENDLESS | {"stream": True}) as running:
        lines = running.iter_lines()
        next(lines)
        with narrow.open_completion(**ENDLESS):
            wait_until(lambda: narrow.stats()["waiting"], "the second request to queue")
            refused = narrow.http.post(TEXT, json=ENDLESS)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        wait_until(lambda: not narrow.stats()["waiting"], "the queue to empty")
        assert narrow.stats()["running"] == 1
    assert narrow.post(TEXT, prompt=[5], max_tokens=1)["usage"]["completion_tokens"] == 1


def test_when_the_front_end_is_killed_the_worker_exits(tiny):
    with LiveServer(tiny) as server, server.open_completion(**ENDLESS):
        wait_until(lambda: server.stats()["running"], "the request to start")
        assert is_running(server.worker_pid)
        server.process.kill()
        wait_until(lambda: not is_running(server.worker_pid), "the worker to exit")


def test_sigterm_finishes_running_requests_refuses_new_ones_exits_0_and_leaves_no_process(tiny):
    with LiveServer(tiny, ["--shutdown-timeout", PATIENCE]) as server, ThreadPoolExecutor(1) as pool:
        server.post(TEXT, prompt=[5], structured_outputs={"regex": "a+"})  # starts the process that tries grammars
        tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
        children = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
        assert len(children) == 2
        os.kill(server.worker_pid, signal.SIGSTOP)
        running = pool.submit(server.stream, TEXT, prompt=[5], max_tokens=50, ignore_eos=True)
        wait_until(lambda: server.http.get("/v1/usage").json()["requests"] == 2, "the request to be accepted")
        server.process.terminate()
        server.wait_for("draining")
        assert (server.http.get("/health").status_code, server.http.get("/health/live").status_code) == (503, 200)
        refused = server.http.post(TEXT, json={"prompt": [5]})
        assert (refused.status_code, refused.json()["error"]["message"]) == (503, "The server is shutting down.")
        os.kill(server.worker_pid, signal.SIGCONT)
        assert running.result()[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE) == 0
        assert not any(map(is_running, children))
    assert [event for event in server.events() if event["level"] == "error"] == []


def failed_start(folder, *arguments):
    command = [*OCTAVO, "serve", "--log-level", "warning", *map(str, arguments)]
    done = subprocess.run(
        command, env=clean_environment(), cwd=folder, capture_output=True, text=True, timeout=PATIENCE
    )
    [line] = done.stderr.splitlines()
    return done.returncode, line


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, line = failed_start(tmp_path, "--port", port)
    assert status == 1
    assert f"Port {port} on 127.0.0.1 is already in use" in line


def test_a_bad_setting_is_one_line_and_status_2(tmp_path):
    status, line = failed_start(tmp_path, "--port", "eighty")
    assert status == 2
    assert "port 'eighty'" in line


def test_a_missing_folder_is_one_line(tmp_path):
    assert failed_start(tmp_path, "./nowhere", "--port", 0) == (1, "octavo: The model folder ./nowhere does not exist.")


def test_weights_that_the_worker_cannot_load_are_one_line(tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    status, line = failed_start(tmp_path, broken, "--port", 0)
    assert status == 1
    assert "model.safetensors" in line
