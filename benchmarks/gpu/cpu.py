"""The CPU kernels on all of the host's cores, and on a quarter of them, beside the host's own limits.

python -m benchmarks.gpu.cpu [--tiny]
"""

import argparse
import sys
from dataclasses import asdict
from functools import partial

import torch

from benchmarks.gpu.cases import Figures, run_cases
from benchmarks.gpu.costs import decode_bytes
from benchmarks.gpu.shapes import published_spec
from benchmarks.machine import built_probe
from benchmarks.random_checkpoint import STORED_FORMATS
from benchmarks.random_model import random_engine
from benchmarks.scaling import LOADS, Load, step_milliseconds
from config.machine import default_threads
from engine.core import Engine
from engine.models.spec import ModelSpec

_LAYERS = 8  # which are far beyond any processor's caches, and are packed in a few seconds
_CASE_SECONDS = 15
_MODELS = ("qwen3-30b-a3b", "q4_k"), ("qwen3.5-9b", "q4_k"), ("qwen3.5-9b", "bf16")


def limits(_: None, threads: int) -> Figures:
    with built_probe() as probe:
        return asdict(probe(threads))


@torch.inference_mode()
def start(spec: ModelSpec, stored: str, threads: int) -> Engine:
    formats = STORED_FORMATS[stored]
    engine = random_engine(spec, formats, device="cpu", threads=threads, max_num_batched_tokens=256, max_model_len=8192)
    if engine.backend.name != "cpu":
        raise RuntimeError("the native kernels are missing; the stage cpu/build compiles them")
    return engine


@torch.inference_mode()
def measure(engine: Engine, spec: ModelSpec, stored: str, load: Load) -> Figures:
    milliseconds = step_milliseconds(engine, load)
    seconds = milliseconds["all"] / 1e3
    figures: Figures = {"step_ms": milliseconds["all"], "tokens_s": (load.prompt or load.sequences) / seconds}
    if not load.prompt:
        figures["gb_s"] = decode_bytes(spec, STORED_FORMATS[stored], load.sequences, load.history) / seconds / 1e9
    return figures


def run_model(shape: str, stored: str, threads: int, tiny: bool) -> bool:
    spec = published_spec(shape, _LAYERS, tiny)
    title = f"{len(spec.layers)} layers of {shape}-{stored}, {threads} threads"
    cases = {f"{title}, {name}": partial(measure, spec=spec, stored=stored, load=load) for name, load in LOADS.items()}
    return run_cases(partial(start, spec, stored, threads), cases, _CASE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy shapes, which check this script and nothing else")
    tiny = parser.parse_args().tiny
    threads = default_threads()
    outcomes = [run_cases(lambda: None, {f"limits, {threads} threads": partial(limits, threads=threads)})]
    outcomes += [run_model(shape, stored, threads, tiny) for shape, stored in _MODELS]
    if threads >= 4:
        outcomes.append(run_model(*_MODELS[0], threads // 4, tiny))
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
