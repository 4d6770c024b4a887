"""What outlasts a real server: after a stop, after `kill -9`, and on a disk that fails."""

import json
import os
import random
import resource
import signal
import subprocess
import time

import openai
import pytest

from tests.e2e.batching import TEXT, ended, finished, jsonl, results_of, start_batch
from tests.e2e.live import OCTAVO, LiveServer, clean_environment, wait_until
from tests.server.scripted import TEMPLATE

LONG = {"prompt": list(range(100, 400)), "max_tokens": 8, "logprobs": 2, "temperature": 0}


def flags_for(folder, *more):
    return ["--data-dir", folder, "--disk-cache-budget", "256MiB", "--chat-template", TEMPLATE, "--threads", 1, *more]


def as_key(server, key):
    server.http.headers["authorization"] = f"Bearer {key}"
    return server.openai.with_options(api_key=key)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def completed(server, batch):
    return server.openai.batches.retrieve(batch.id).request_counts.completed


def kill(server):
    server.process.kill()
    server.process.wait()


def test_a_keys_prefixes_responses_files_and_usage_follow_it_to_another_place_and_name(tmp_path):
    with LiveServer(flags=flags_for(tmp_path, "--api-key", "one,two")) as server:
        client = as_key(server, "two")
        kept, deleted = (client.responses.create(input="hi", max_output_tokens=3) for _ in range(2))
        client.responses.delete(deleted.id)
        file, cold = client.files.create(file=b"x", purpose="batch"), server.post(TEXT, **LONG)
        usage = server.http.get("/v1/usage").json()
        command = [*OCTAVO, "serve", "--port", "0", "--data-dir", tmp_path]
        second = subprocess.run(command, env=clean_environment(), cwd=tmp_path, capture_output=True, text=True)
        assert second.returncode == 1 and "Another server is using the data-dir" in second.stderr
    with LiveServer(flags=flags_for(tmp_path, "--api-key", "bo: two,one")) as server:
        client = as_key(server, "two")
        assert server.http.get("/v1/usage").json() == usage | {"key": "bo"} and usage["requests"] == 3
        assert client.responses.retrieve(kept.id) == kept and list(client.files.list()) == [file]
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(deleted.id)
        warm = server.post(TEXT, **LONG)
        assert warm["choices"] == cold["choices"] and (cached(cold), cached(warm)) == (0, 288)
        assert cached(server.post(TEXT, **LONG, cache_salt="s")) == 0
        assert not list(as_key(server, "one").files.list()) and cached(server.post(TEXT, **LONG)) == 0

        wait_until(lambda: not server.stats()["disk_pending_blocks"], "the writer")
        os.kill(server.worker_pid, signal.SIGKILL)
        server.wait_for("worker_died")
        assert cached(server.post(TEXT, **LONG)) == 288 and server.stats()["disk_read_blocks"] == 18
        as_key(server, "two")
        server.post("/v1/cache/reset")
        assert not list(tmp_path.rglob("*.block")) and cached(server.post(TEXT, **LONG)) == 0


def test_a_batch_and_a_background_response_carry_on_after_each_kill_and_stop(tiny, tmp_path):
    bodies = [{"prompt": [5, number], "max_tokens": 60, "ignore_eos": True} for number in range(400)]
    asked = {"input": "hi", "max_output_tokens": 2500, "extra_body": {"ignore_eos": True}}
    rng, flags, counts = random.Random(0), flags_for(tmp_path, "--max-num-seqs", 4), []
    with LiveServer(tiny, flags) as server:
        with server.openai.responses.create(**asked, background=True, stream=True) as stream:
            seen = [next(stream) for _ in range(5)]
        batch = start_batch(server.openai, jsonl(bodies))
        kill(server)
    for stop in (kill, kill, lambda _: None, kill):
        with LiveServer(tiny, flags) as server:
            counts.append(completed(server, batch))
            wait_until(lambda: completed(server, batch) > counts[-1], "a result")
            time.sleep(rng.random() / 5)
            stop(server)
    with LiveServer(tiny, flags) as server:
        client = server.openai
        output, errors = results_of(client, batch := ended(client, batch))
        assert counts == sorted(set(counts)) and batch.request_counts.completed == 400 and not errors
        assert [line["custom_id"] for line in output] == [f"r{number}" for number in range(400)]
        for line, body in list(zip(output, bodies, strict=True))[::40]:
            assert line["response"]["body"]["choices"] == server.post(TEXT, **body)["choices"]
        response = finished(client, seen[0].response)
        assert response.output_text == client.responses.create(**asked).output_text
        again = list(client.responses.retrieve(response.id, stream=True, starting_after=seen[-1].sequence_number))
        assert (again[0].type, again[-1].response) == ("response.created", response)


def test_a_disk_that_fills_gives_one_warning_and_serving_goes_on_and_a_batch_waits(tiny, tmp_path):
    with LiveServer(tiny, flags_for(tmp_path)) as server:

        def limit(size):
            for pid in server.process.pid, server.worker_pid:
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        client = server.openai
        batch = start_batch(client, jsonl([{"prompt": "hi", "max_tokens": 200, "ignore_eos": True}] * 70))
        limit(100)
        assert [cached(server.post(TEXT, **LONG)) for _ in range(2)] == [0, 288]
        response = client.responses.create(input="hi", max_output_tokens=3)
        assert client.responses.retrieve(response.id) == response
        with pytest.raises(openai.InternalServerError, match="disk cannot take this"):
            client.files.create(file=b"x" * 999, purpose="batch")
        assert client.batches.retrieve(batch.id).status in ("validating", "in_progress")
        limit(resource.RLIM_INFINITY)
        assert ended(client, batch).request_counts.completed == 70 and len(list(tmp_path.glob("files/*"))) == 2
    assert [event["event"] for event in server.events() if event["level"] != "info"] == ["data_dir_failing"]


def test_among_several_models_each_has_its_blocks_and_usage_and_a_batch_uses_them_all(tiny, tmp_path):
    (models := tmp_path / "models.toml").write_text(
        f'[a]\nmodel = "{tiny}"\n[b]\nmodel = "{tiny}"\nchat-template = {json.dumps(TEMPLATE)}\n'
    )
    flags = ["--models", models, "--data-dir", tmp_path, "--disk-cache-budget", "64MiB", "--threads", 1]
    with LiveServer(None, flags) as server:
        batch = start_batch(server.openai, jsonl(LONG | {"model": name} for name in "ab"))
        output, _ = results_of(server.openai, ended(server.openai, batch))
        assert [line["response"]["body"]["model"] for line in output] == ["a", "b"]
    with LiveServer(None, flags) as server:
        usage = server.http.get("/v1/usage").json()
        assert (usage["requests"], usage["models"]["b"]["prompt_tokens"]) == (2, 300)
        server.post("/v1/cache/reset?model=a")
        check_background_responses_do_not_wait_for_the_model(server, "b")
        assert [cached(server.post(TEXT, **LONG, model=name)) for name in "ab"] == [0, 288]


def check_background_responses_do_not_wait_for_the_model(server, model):
    client, asked = server.openai, {"model": model, "background": True, "max_output_tokens": 3}
    queued = client.responses.create(input="hi", **asked)
    unfit = client.responses.create(input="hi", **asked, extra_body={"logit_bias": {"999999": 1}})  # no such token
    with pytest.raises(openai.BadRequestError, match="'input' is required"):
        client.responses.create(**asked)
    with client.responses.create(input="hi", stream=True, **asked) as stream:
        created = next(stream)
        assert not server.events("model_ready")
        assert (queued.status, queued.model, created.response.status) == ("queued", model, "queued")
        *_, last = stream
    assert last.response.id == created.response.id and finished(client, queued).usage.output_tokens == 3
    assert finished(client, unfit).error.code == "invalid_prompt"
