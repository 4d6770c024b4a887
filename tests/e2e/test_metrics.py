import os
import signal
import time
from collections import Counter

from tests.e2e.live import MODEL, samples, scrape, wait_until


def test_counters_grow_by_what_the_replies_say_was_used(server):
    before, account = scrape(server), server.http.get("/v1/usage").json()
    body = {"prompt": list(range(700, 770)), "max_tokens": 5, "ignore_eos": True, "temperature": 0}
    server.post("/v1/completions", **body)
    server.post("/v1/completions", n=2, **body)
    grown = scrape(server) - before
    expected = {
        "vllm:prompt_tokens_total": 140,
        "vllm:prefix_cache_queries_total": 140,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:generation_tokens_total": 15,
        "vllm:request_success_totallength": 3,
        "vllm:request_success_totalstop": 0,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:time_to_first_token_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 3,
        "vllm:request_generation_tokens_sum": 15,
    }
    assert {name: grown[name] for name in expected} == expected
    assert grown["octavo:attention_launches_total"] and grown["vllm:inter_token_latency_seconds_count"]
    now = server.http.get("/v1/usage").json()
    assert now.pop("key") is None
    used = {name: count - account[name] for name, count in now.items()}
    assert used == {"requests": 2, "prompt_tokens": 140, "cached_tokens": 64, "completion_tokens": 15}


def test_the_gauges_that_routers_read_follow_a_request_and_need_no_step(server):
    aborts = scrape(server)["vllm:request_success_totalabort"]
    [config] = [sample.labels for sample in samples(server) if sample.name == "vllm:cache_config_info"]
    blocks = server.stats()["blocks"]
    assert (config["model_name"], config["block_size"], config["num_gpu_blocks"]) == (MODEL, "32", str(blocks))
    with server.open_completion(prompt=list(range(900, 1000)), max_tokens=4000, ignore_eos=True):
        wait_until(lambda: server.stats()["running"], "the request to run")
        os.kill(server.worker_pid, signal.SIGSTOP)
        try:
            busy = scrape(server)
        finally:
            os.kill(server.worker_pid, signal.SIGCONT)
    assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (1, 0)
    assert busy["vllm:kv_cache_usage_perc"] == busy["octavo:kv_cache_used_blocks"] / blocks >= 4 / blocks
    wait_until(lambda: not server.stats()["running"], "the abort")
    idle = scrape(server)
    assert idle["octavo:kv_cache_cached_blocks"] >= 3
    assert idle["vllm:kv_cache_usage_perc"] == 0
    assert idle["vllm:request_success_totalabort"] == aborts + 1


def test_the_queue_time_counts_the_wait_for_a_worker_that_stands_still(server):
    before = scrape(server)["vllm:request_queue_time_seconds_sum"]
    os.kill(server.worker_pid, signal.SIGSTOP)
    with server.open_completion(prompt=[5], max_tokens=1) as client:
        try:
            wait_until(lambda: server.stats()["waiting"], "the request to be accepted")
            time.sleep(0.3)
        finally:
            os.kill(server.worker_pid, signal.SIGCONT)
        assert client.recv(99).startswith(b"HTTP/1.1 200")
    assert scrape(server)["vllm:request_queue_time_seconds_sum"] - before >= 0.3


def test_the_block_map_agrees_with_the_statistics(server):
    server.post("/v1/completions", prompt=list(range(1200, 1300)), max_tokens=1)
    counts = Counter()
    for state, count in server.http.get("/v1/overview/blocks").json()["runs"]:
        counts[state] += count
    stats = server.stats()
    assert stats["cached_blocks"] >= 3
    assert counts == {0: stats["slabs"] * stats["slab_blocks"] - stats["cached_blocks"], 1: stats["cached_blocks"]}
