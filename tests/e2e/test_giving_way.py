"""Two real models that take turns, and every kind of work that nobody is reading."""

import contextlib
import json
import socket
from collections import defaultdict

import httpx
from websockets.sync.client import connect

from tests.e2e.live import PATIENCE, LiveServer, is_running, wait_until
from tests.e2e.tiny_model import write_tiny_model

SMALL_BUFFER = socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10
SAMPLED = {"model": "first", "temperature": 1, "top_k": 0, "seed": 1, "ignore_eos": True}
# More tokens than a socket and the backlog hold, so that it cannot finish unread.
COMPLETION = SAMPLED | {"prompt": "One, two,", "n": 8, "max_tokens": 250, "logprobs": 20}
MEGABYTES = SAMPLED | {"prompt": "=" * 50_000, "n": 100, "max_tokens": 1, "echo": True}
ENDLESS = SAMPLED | {"input": "Go on.", "max_output_tokens": 100_000}
WITH_LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 20}


def tokens_of(chunks):
    """Each choice's tokens with their logprobs."""
    tokens = defaultdict(list)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        if logprobs := choice["logprobs"]:
            tokens[choice["index"]] += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    return tokens


def start_batch(live):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": COMPLETION}
    file = live.openai.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    return live.openai.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h").id


def open_unread_socket(live):
    plain = socket.socket()
    plain.setsockopt(*SMALL_BUFFER)
    plain.connect(("127.0.0.1", live.port))
    return connect(
        f"ws://127.0.0.1:{live.port}/v1/responses", sock=plain, max_queue=1, compression=None, close_timeout=0
    )


def test_unread_and_background_work_gives_way_and_goes_on_with_the_same_text(tmp_path):
    table = (
        f"model = '{write_tiny_model(tmp_path)}'\nkv-cache-budget = '500MiB'\nchat-template = '{{{{ messages }}}}'\n"
    )
    (tmp_path / "models.toml").write_text(f"[first]\n{table}[second]\n{table}")
    flags = ["--models", tmp_path / "models.toml", "--memory-limit", "1500MiB", "--data-dir", tmp_path / "data"]
    flags += ["--slow-client-timeout", PATIENCE, "--threads", 1]
    with LiveServer(None, flags) as live, contextlib.ExitStack() as stack:
        transport = httpx.HTTPTransport(socket_options=[SMALL_BUFFER])
        slow = stack.enter_context(httpx.Client(base_url=live.url, transport=transport, timeout=PATIENCE))
        whole = stack.enter_context(slow.stream("POST", "/v1/completions", json=MEGABYTES))
        stream = stack.enter_context(slow.stream("POST", "/v1/completions", json=COMPLETION | {"stream": True}))
        websocket = stack.enter_context(open_unread_socket(live))
        websocket.send(json.dumps(ENDLESS | WITH_LOGPROBS | {"type": "response.create"}))
        websocket.recv()
        background = live.post("/v1/responses", background=True, **ENDLESS)["id"]
        batch = start_batch(live)
        wait_until(lambda: live.http.get("/v1/usage").json()["requests"] == 5, "all the work to be accepted")

        live.post("/v1/completions", model="second", prompt="a", max_tokens=1)
        assert live.wait_for("model_unloaded")["paused_requests"] >= 4
        assert not is_running(live.wait_for("model_ready")["worker_pid"])
        assert live.http.get(f"/v1/responses/{background}").json()["status"] == "in_progress"
        assert live.post(f"/v1/responses/{background}/cancel")["status"] == "cancelled"
        websocket.socket.shutdown(socket.SHUT_RDWR)

        assert len(json.loads(whole.read())["choices"]) == 100
        chunks = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
        output = wait_until(lambda: live.openai.batches.retrieve(batch).output_file_id, "the batch")
        line = json.loads(live.openai.files.content(output).read())
        undisturbed = tokens_of([live.post("/v1/completions", **COMPLETION)])
        assert len(undisturbed[7]) == 250
        assert tokens_of(chunks) == tokens_of([line["response"]["body"]]) == undisturbed
        assert [event["model_name"] for event in live.events("model_ready")] == ["first", "second", "first"]
        assert not live.events("worker_died") and not live.events("worker_restarted")
