"""OpenVINO GenAI's continuous batching, driven by lines of JSON. It runs in OpenVINO's own Python environment.

python openvino_peer.py MODEL_FOLDER THREADS CACHE_PRECISION

Each line of input has `bodies` (completion requests) and `clients`. Its answer is a line with the seconds they took.
"""

import importlib
import itertools
import json
import sys
import time
from typing import Any

import numpy

openvino = importlib.import_module("openvino")  # by name, since the project's type check runs without them
genai = importlib.import_module("openvino_genai")
_request_ids = itertools.count()


def open_pipeline(folder: str, threads: str, cache_precision: str) -> Any:
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 3  # GB
    scheduling.max_num_batched_tokens = 512
    scheduling.enable_prefix_caching = True
    options = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": cache_precision}
    return genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", options)


def start(pipeline: Any, body: dict[str, Any]) -> Any:
    """Submits one completion request, and returns its handle."""
    options = {"max_new_tokens": body["max_tokens"], "ignore_eos": True}
    if body["temperature"]:
        options |= {"do_sample": True, "temperature": body["temperature"], "top_p": body["top_p"]}
    prompt = openvino.Tensor(numpy.array([body["prompt"]], numpy.int64))
    return pipeline.add_request(next(_request_ids), prompt, genai.GenerationConfig(**options))


def serve(pipeline: Any, bodies: list[dict[str, Any]], clients: int) -> None:
    """Runs all the requests, with at most `clients` at a time."""
    unsent = iter(bodies)
    running: list[tuple[Any, int]] = []
    while True:
        for body in itertools.islice(unsent, clients - len(running)):
            running.append((start(pipeline, body), body["max_tokens"]))
        if not running:
            return
        pipeline.step()
        for handle, wanted in running.copy():
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                running.remove((handle, wanted))
                made = sum(len(output.generated_ids) for output in handle.read_all())
                if made != wanted:
                    sys.exit(f"A reply has {made} tokens where {wanted} were asked for.")


def main() -> None:
    pipeline = open_pipeline(*sys.argv[1:])
    for line in sys.stdin:
        job = json.loads(line)
        started = time.perf_counter()
        serve(pipeline, job["bodies"], job["clients"])
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
