"""Three stages on two hosts of a real Ray cluster, beside a single server. The tests share them, in this order.

The worker is on the near host, and the far one has two nodes.
"""

import base64
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.e2e.live import OCTAVO, PATIENCE, LiveServer, clean_environment, is_running, scrape, wait_until
from tests.e2e.live_ray import LiveRay
from tests.e2e.two_hosts import ADDRESS, FAR, NEAR, LiveStages, TwoHosts
from tests.engine.adapters import save_adapter
from tests.engine.harness import VOCABULARY, random_model
from tests.engine.towers import ImageModel, picture_file

KEY = "a-secret-that-ray-never-sees"
STALL_SECONDS = 8
ON_CPU = ["--device", "cpu"]  # the near node also has a made-up GPU
CUT = [*ON_CPU, "--pipeline-parallel-size", 3, "--stall-timeout", STALL_SECONDS]
USUAL = ["--served-model-name", "tiny", "--max-model-len", 1024, "--max-num-batched-tokens", 64, "--threads", 1]
# Replies keep to three tokens, so that drafts are sometimes right.
SAMPLING = {"temperature": 1.0, "logit_bias": dict.fromkeys(["11", "12", "13"], 15), "ignore_eos": True}
LONG = SAMPLING | {"prompt": "w5 w6", "max_tokens": 400, "seed": 7}


def save_tokenizer(folder, special=()):
    """The `special` tokens have the last ids."""
    words = [*(f"w{number}" for number in range(VOCABULARY - len(special))), *special]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@pytest.fixture(scope="module")
def hosts():
    with TwoHosts() as hosts:
        if hosts.unavailable:
            pytest.skip(f"Ray runs only in network namespaces, and none can be made: {hosts.unavailable}")
        yield hosts


@pytest.fixture(scope="module")
def far_nodes(hosts):
    head = hosts.start_node(NEAR, is_head=True, has_gpu=True)
    first = hosts.start_node(FAR)
    head.wait()
    first.wait()
    return [first, hosts.start_node(FAR).wait()]  # two that start together on one host can choose the same ports


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    save_adapter(random_model(folder / "model", shard="60KB", num_hidden_layers=4), folder / "adapter")
    random_model(folder / "draft", seed=1, num_hidden_layers=1)
    save_tokenizer(folder / "model")
    save_tokenizer(folder / "draft")
    return folder


@pytest.fixture(scope="module")
def flags(folder):
    return [*USUAL, "--speculative", folder / "draft", "--lora-modules", f"tuned={folder / 'adapter'}"]


@pytest.fixture(scope="module")
def single(folder, flags):
    with LiveServer(folder / "model", flags) as server:
        yield server


@pytest.fixture(scope="class")
def staged(hosts, far_nodes, folder, flags):
    with LiveStages(hosts, folder / "model", [*flags, *CUT, "--api-key", KEY], {"OCTAVO_API_KEY": KEY}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def replies(server, seed):
    """The choices and the usage of requests that run together, with and without the adapter."""

    def complete(length):
        prompt = random.Random(seed + length).choices(range(3, 200), k=length)
        body = {"prompt": prompt, "max_tokens": 16, "logprobs": 2, "seed": length, "n": 1 + length % 2}
        return server.post("/v1/completions", model="tuned" if length > 100 else "tiny", **SAMPLING | body)

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(complete, [1, 27, 90, 120, 201]))
    cached = sum(answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers)
    return [answer["choices"] for answer in answers], cached


def text_across(hosts, server, fault):
    """The text of a stream in which the fault came, and the `stage_lost` event. The delay makes the stream last."""
    restarts = scrape(server)["octavo:worker_restarts_total"]
    with hosts.delayed(0.005), server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        text = next(chunks)["choices"][0]["text"]
        fault()
        text += "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert scrape(server)["octavo:worker_restarts_total"] > restarts
    return text, server.events("stage_lost")[-1]


def long_text(server):
    return server.post("/v1/completions", **LONG)["choices"][0]["text"]


def wait_for_ends(pids):
    wait_until(lambda: not any(map(is_running, pids)), "the stages' ends")


def octavo(hosts, *words):
    command = [*hosts.enter[NEAR], *OCTAVO, *map(str, words)]
    environment = clean_environment(hosts.environment)
    return subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True, timeout=PATIENCE)


class TestOneServer:
    def test_replies_are_those_of_one_process_with_drafts_adapters_and_the_prefix_cache(self, hosts, staged, single):
        expected, _ = replies(single, seed=0)
        before = hosts.bytes_received(FAR)
        assert replies(staged, seed=0) == (expected, 0)
        assert hosts.bytes_received(FAR) - before > 400 * 52 * 4  # the prompts' rows
        again, cached_tokens = replies(staged, seed=0)
        assert again == expected and cached_tokens > 0
        counts = scrape(staged)
        assert (
            0 < counts["vllm:spec_decode_num_accepted_tokens_total"] < counts["vllm:spec_decode_num_draft_tokens_total"]
        )

    def test_a_slow_line_changes_no_reply(self, hosts, staged, single):
        with hosts.delayed(0.02):
            assert replies(staged, seed=1) == replies(single, seed=1)

    def test_the_log_names_each_stages_node_and_has_the_actors_lines(self, staged):
        assert [event["node"] for event in staged.events("stage_placed")] == [NEAR, FAR, FAR]
        from_actors = [event for event in staged.events("backend_ready") if "node" in event]
        assert sorted((event["stage"], event["node"]) for event in from_actors) == [(1, FAR), (2, FAR)]
        assert [line for line in staged.lines if not line.startswith("{")] == []

    def test_no_key_enters_ray(self, hosts, staged):
        logs = [path for path in Path(hosts.near.folder).glob("ray/session_latest/logs/**/*") if path.is_file()]
        of_actors = [Path(f"/proc/{pid}/environ") for pid in staged.stage_pids()[1:]]
        assert logs and [path for path in logs + of_actors if KEY.encode() in path.read_bytes()] == []

    def test_a_killed_stage_is_replaced_and_its_stream_carries_on(self, hosts, staged, single):
        pids = staged.stage_pids()
        text, lost = text_across(hosts, staged, lambda: os.kill(pids[1], signal.SIGKILL))
        assert text == long_text(single)
        assert lost["message"].startswith(f"Stage 1, on {FAR}, is gone")
        wait_for_ends(pids)

    def test_a_frozen_stage_is_ended_and_replaced_and_its_stream_carries_on(self, hosts, staged, single):
        pids = staged.stage_pids()
        text, lost = text_across(hosts, staged, lambda: os.kill(pids[2], signal.SIGSTOP))
        assert text == long_text(single)
        assert lost["message"].startswith(f"Stage 2, on {FAR}, has not answered for {STALL_SECONDS} seconds")
        wait_for_ends(pids)

    @pytest.mark.slow
    def test_a_stream_outlasts_a_short_partition(self, hosts, staged, single):
        losses = len(staged.events("stage_lost"))

        def partition():
            with hosts.partitioned():
                wait_until(lambda: len(staged.events("stage_lost")) > losses, "the loss")

        pids = staged.stage_pids()
        text, lost = text_across(hosts, staged, partition)
        assert text == long_text(single) and lost["where"] == f"on {FAR}"
        wait_for_ends(pids)

    @pytest.mark.slow
    def test_without_a_node_requests_fail_in_time_and_a_new_node_ends_that(self, hosts, far_nodes, staged, single):
        far_nodes.pop().kill()
        refused = staged.http.post("/v1/completions", json=LONG)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "stages_unavailable")
        assert staged.http.get("/health").status_code == 503
        assert "no room for stage" in staged.events("worker_start_failed")[-1]["message"]
        far_nodes.append(hosts.start_node(FAR).wait())
        wait_until(lambda: staged.http.get("/health").status_code == 200, "the recovery")
        assert long_text(staged) == long_text(single)

    def test_the_actors_end_with_a_server_that_is_killed(self, staged):
        pids = staged.stage_pids()
        staged.process.kill()
        os.kill(pids[0], signal.SIGKILL)
        wait_for_ends(pids)


def test_an_address_without_a_cluster_is_refused(hosts, folder):
    result = octavo(hosts, "serve", folder / "model", *CUT, "--ray-address", f"{FAR}:1")
    assert result.returncode and f"ray-address is {FAR}:1, but no Ray cluster answers there" in result.stderr


@pytest.mark.slow
def test_the_plan_shows_each_nodes_part_and_refuses_more_stages_than_nodes(hosts, far_nodes, folder):
    plan = ["plan", folder / "model", *ON_CPU, "--ray-address", ADDRESS, "--pipeline-parallel-size"]
    shown = octavo(hosts, *plan, 2)
    assert f"cpu on {NEAR}" in shown.stdout and f"cpu on {FAR}" in shown.stdout, shown.stderr
    refused = octavo(hosts, *plan, 4)
    assert refused.returncode and "the Ray cluster has room for 3" in refused.stderr


@pytest.mark.slow
def test_a_node_whose_weights_differ_is_refused(hosts, far_nodes, folder, tmp_path):
    other = shutil.copytree(folder / "model", tmp_path / "other")
    shard = max(other.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with hosts.on_far_host(folder / "model", other):
        result = octavo(hosts, "serve", folder / "model", *CUT, "--ray-address", ADDRESS)
    assert result.returncode and f"on {FAR}, cannot be loaded: Its {folder}/model/{shard.name} differs" in result.stderr


@pytest.mark.slow
def test_a_node_with_other_code_is_refused(hosts, far_nodes, folder, tmp_path):
    (tmp_path / "version.py").write_text('__version__ = "0.0.1"\n')
    with hosts.on_far_host(Path(__file__).parents[2] / "config" / "version.py", tmp_path / "version.py"):
        result = octavo(hosts, "serve", folder / "model", *CUT, "--ray-address", ADDRESS)
    assert result.returncode and f"on {FAR}, has Octavo 0.0.1" in result.stderr


@pytest.mark.slow
def test_replies_about_an_image_are_those_of_one_process(hosts, far_nodes, tmp_path):
    """Qwen's features are added in each of the three stages."""
    ImageModel(tmp_path, "qwen3_vl")
    save_tokenizer(tmp_path, ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"])
    url = f"data:image/png;base64,{base64.b64encode(picture_file(0, 90, 41)).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": " w5 w6"}]
    body = SAMPLING | {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "logprobs": True, "seed": 1}
    flags = [*USUAL, "--chat-template", "{% for message in messages %}{{ message.content }}{% endfor %}"]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = pool.map(stack.enter_context, [LiveServer(tmp_path, flags), LiveStages(hosts, tmp_path, flags + CUT)])
        whole, cut = (server.post("/v1/chat/completions", **body) for server in servers)
    assert cut["choices"] == whole["choices"] and whole["usage"]["prompt_tokens"] > 20


@pytest.mark.slow
def test_stages_take_their_nodes_gpus(hosts, far_nodes, folder, single):
    flags = [*USUAL, "--max-model-len", 64, "--max-num-seqs", 2, "--device", "cuda", "--pipeline-parallel-size", 2]
    body = {"prompt": "w5 w6 w7", "max_tokens": 3, "temperature": 0, "logprobs": 1}
    [expected] = single.post("/v1/completions", **body)["choices"]
    interpreted = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parent / "unchecked_gpu")}
    node = hosts.start_node(FAR, has_gpu=True, env=interpreted).wait()
    with LiveStages(hosts, folder / "model", flags, interpreted) as server:
        [choice] = server.post("/v1/completions", **body)["choices"]
        backends = {event.get("node"): event["backend"] for event in server.events("backend_ready")}
    node.kill()
    assert backends == {None: "cuda", FAR: "cuda"} and choice["text"] == expected["text"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=0.02)


@pytest.mark.slow
def test_a_replica_of_two_stages_crosses_nodes_and_its_stream_outlives_it(hosts, far_nodes, folder, single):
    flags = [*USUAL, *ON_CPU, "--threads", 2, "--pipeline-parallel-size", 2, "--replicas", 1, "--address", ADDRESS]
    with LiveRay(hosts.near, folder / "model", flags) as server:
        [share] = server.events("replica_share")
        assert (share["threads"], share["stages"], share["across_nodes"]) == (2, 2, True)
        [victim] = map(server.started, server.replicas())
        later_stage = wait_until(lambda: server.events("stage_placed")[1:], "the stages' lines")[0]["pid"]
        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            text = next(chunks)["choices"][0]["text"]
            os.kill(victim["pid"], signal.SIGKILL)
            text += "".join(chunk["choices"][0]["text"] for chunk in chunks)
        assert text == long_text(single) and server.events("request_moved")
        wait_for_ends([victim["worker_pid"], later_stage])
