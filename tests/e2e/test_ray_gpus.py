"""Replicas that each take a GPU. Ray is told of two, and Triton's interpreter stands in for them."""

from pathlib import Path

import pytest

from tests.e2e.live_ray import LiveRay
from tests.e2e.namespace import Namespace
from tests.engine.gguf_files import gguf_model

GPUS = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "4,7", "TRITON_INTERPRET": "1"}
GPUS["PYTHONPATH"] = str(Path(__file__).parent / "unchecked_gpu")
FLAGS = ["--device", "cuda", "--dtype", "float32", "--max-num-seqs", 1, "--max-num-batched-tokens", 2]
FLAGS += ["--speculative", "off", "--memory-limit", "3GiB"]


def test_each_replica_serves_on_a_gpu_of_its_own_and_too_many_are_refused(tmp_path):
    model, _ = gguf_model(tmp_path / "m.gguf", kind="F32", num_hidden_layers=1)
    with Namespace() as namespace:
        if namespace.unavailable:
            pytest.skip(f"Ray runs only in a network namespace, and none can be made: {namespace.unavailable}")
        with LiveRay(namespace, model, FLAGS, env=GPUS) as live:
            assert live.post("/v1/completions", prompt=[5], max_tokens=1)["usage"]["completion_tokens"] == 1
            workers = [live.started(replica)["worker_pid"] for replica in live.replicas()]
            variables = {each for pid in workers for each in Path(f"/proc/{pid}/environ").read_text().split("\0")}
            assert {"CUDA_VISIBLE_DEVICES=4", "CUDA_VISIBLE_DEVICES=7"} <= variables
            assert [event["backend"] for event in live.events("backend_ready")] == ["cuda"] * 2
        too_many = LiveRay(namespace, model, [*FLAGS, "--replicas", 3], env=GPUS)
        with pytest.raises(AssertionError, match="each of the 3 replicas needs a GPU of its own, but Ray finds 2"):
            too_many.__enter__()
