"""A published model's shape with random weights, in a real engine on the GPU: its start, its memory and its speed.

python -m benchmarks.gpu.models SHAPE FORMAT [--mtp] [--check] [--tiny]
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from structlog.testing import capture_logs

from benchmarks.gpu import loads
from benchmarks.gpu.cases import Cases, Figures, run_cases
from benchmarks.gpu.loads import Lengths, Loads
from benchmarks.gpu.results import record
from benchmarks.gpu.shapes import CONFIGS, FEW_LAYERS, published_spec
from benchmarks.gpu.timing import Meter, open_card
from benchmarks.random_checkpoint import STORED_FORMATS, StoredFormats, stored_as
from benchmarks.random_model import random_engine
from engine.core import Engine
from engine.kernels.cuda.card import Card
from engine.models.parameter_count import weight_bytes
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.startup import self_check

_GIB = 1 << 30
_WORKING_BYTES = 6 * _GIB  # beside the weights, for the steps and for 32 users' cache
_USABLE = 0.9  # of the free memory, after the plan's headroom
_CONTEXT = 16_384
_CASE_SECONDS = 20
_NO_CHECKS: dict[str, Any] = dict.fromkeys(["check_kernels", "check_attention", "check_graphs"], lambda *_: None)
_LOST_GOAL = 0.01  # of the weights
_TINY_SETTINGS = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 64, "speculative_tokens": 2}


class Started(NamedTuple):
    """A model on the GPU."""

    loads: Loads
    card: Card
    weight_bytes: int
    is_quantized: bool
    announced: dict[str, Any]  # the fields of its backend_ready event
    late_kernels: list[str]  # that Triton has compiled, or read from its cache, since the engine was ready


def fitting_layers(shape: str, formats: StoredFormats, free_bytes: int) -> int:
    """The most layers of a model that fit in this much memory, in steps that keep its mix of layers."""
    layers: int = CONFIGS[shape]["num_hidden_layers"]
    while layers > FEW_LAYERS:
        if _weight_bytes(published_spec(shape, layers), formats) + _WORKING_BYTES <= _USABLE * free_bytes:
            break
        layers = max(FEW_LAYERS, layers - FEW_LAYERS)
    return layers


def start(shape: str, formats: StoredFormats, mtp: bool, check: bool, tiny: bool) -> Started:
    """Starts an engine as a server does: with `check` a few layers, and otherwise as many as fit, but unchecked.

    So a self-check that fails loses no measurement, and its time is spent only once.
    """
    card = open_card(tiny)
    layers = FEW_LAYERS if check or tiny else fitting_layers(shape, formats, card.free_bytes())
    spec = published_spec(shape, layers, tiny)
    return start_spec(shape, spec, formats, check, tiny, loads.FULL, speculative="mtp" if mtp else "ngram")


def usual_settings(tiny: bool) -> dict[str, Any]:
    return _TINY_SETTINGS if tiny else {"max_model_len": _CONTEXT}


@torch.inference_mode()
def start_spec(
    shape: str, spec: ModelSpec, formats: StoredFormats, check: bool, tiny: bool, lengths: Lengths, **settings: Any
) -> Started:
    """Starts an engine for some layers of a shape, with these settings besides the usual ones."""
    card = open_card(tiny)
    meter = Meter(card)
    kernels: list[str] = []
    triton.knobs.compilation.listener = lambda *, src, **_: kernels.append(src.name)
    started = time.perf_counter()
    with nullcontext() if check else patch.multiple(self_check, **_NO_CHECKS):
        engine, announced = start_engine(spec, formats, **usual_settings(tiny), **settings)
    record(
        "start",
        layers=f"{len(spec.layers)} of {CONFIGS[shape]['num_hidden_layers']}",
        seconds=time.perf_counter() - started,
        kernels=len(kernels),
    )
    kernels.clear()
    return Started(
        loads=Loads(engine, spec, formats, meter, loads.TINY if tiny else lengths),
        card=card,
        weight_bytes=_weight_bytes(spec, formats),
        is_quantized=formats.layers is not None,
        announced=announced,
        late_kernels=kernels,
    )


def start_engine(spec: ModelSpec, formats: StoredFormats, **settings: Any) -> tuple[Engine, dict[str, Any]]:
    """Returns the engine and the fields of its backend_ready event, or raises if it has fallen back in any way."""
    with capture_logs() as log:
        try:
            engine = random_engine(spec, formats, device="cuda", **settings)
        finally:
            for event in log:
                print(f"{event['event']}: {event.get('message')}", flush=True)
    if slower := [event["message"] for event in log if event["event"] == "slower_path"]:
        raise RuntimeError(" ".join(slower))
    [announced] = [event for event in log if event["event"] == "backend_ready"]
    return engine, dict(announced)


def _weight_bytes(spec: ModelSpec, formats: StoredFormats) -> int:
    return weight_bytes(stored_as(spec, formats), Precision(spec.dtype))


def findings(started: Started) -> Figures:
    """What the self-check did. With quantized weights, it must have found the same bits for any number of rows."""
    announced = started.announced
    # The interpreter multiplies with numpy, whose order of sums depends on the rows.
    if started.is_quantized and not announced["exact"] and not started.card.interpreted:
        raise ArithmeticError(f"the bits vary with the batch in {', '.join(announced['varies_with_batch'])}")
    return {
        "cases": announced["self_check_cases"],
        "seconds": announced["self_check_seconds"],
        "exact": announced["exact"],
    }


def memory_at_start(started: Started) -> Figures:
    """What torch holds once the model has loaded. It has lost what it cannot give back, outside the graphs' pool."""
    figures: Figures = {"weights_gib": started.weight_bytes / _GIB}
    if started.card.interpreted:
        return figures
    started.card.release_cached()
    segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    ordinary = [each for each in segments if tuple(each["segment_pool_id"]) == (0, 0)]
    lost = sum(each["total_size"] - each["requested_size"] for each in ordinary) / started.weight_bytes
    return figures | {
        "allocated_gib": torch.cuda.memory_allocated() / _GIB,
        "reserved_gib": torch.cuda.memory_reserved() / _GIB,
        "graphs_gib": (torch.cuda.memory_reserved() - sum(each["total_size"] for each in ordinary)) / _GIB,
        "lost_share": lost,
        "goal": f"at most {_LOST_GOAL:.0%} {'met' if lost <= _LOST_GOAL else 'MISSED'}",
    }


def after_the_loads(started: Started) -> Figures:
    """The most memory that torch has held, and the kernels that were not ready at the start, which should be none."""
    figures: Figures = {"late_kernels": " ".join(sorted(set(started.late_kernels))) or "none"}
    if not started.card.interpreted:
        figures["most_allocated_gib"] = torch.cuda.max_memory_allocated() / _GIB
        figures["most_reserved_gib"] = torch.cuda.max_memory_reserved() / _GIB
    return figures


def timed(load: Callable[[Loads], Figures]) -> Callable[[Started], Figures]:
    return torch.inference_mode()(lambda started: load(started.loads))


def _untimed(load: Callable[[Loads], Figures]) -> Callable[[Started], Figures]:
    def run(started: Started) -> Figures:
        timed(load)(started)
        return {}

    return run


def cases(mtp: bool, check: bool) -> Cases[Started]:
    """What is done with a started model. A check only shows that drafts and a prompt go through."""
    if check:
        return {"speculation": _untimed(Loads.speculation), "findings": findings}
    if mtp:
        return {"speculation, MTP head": timed(Loads.speculation), "after the loads": after_the_loads}
    return {
        "memory": memory_at_start,
        "one user": timed(Loads.one_user),
        "a prompt": timed(Loads.prompt),
        f"{loads.FULL.users} users": timed(Loads.many_users),
        "speculation, n-grams": timed(Loads.speculation),
        "one user after a prompt": timed(Loads.one_user_after_a_prompt),
        "a prompt beside a stream": timed(Loads.prompt_beside_a_stream),
        "after the loads": after_the_loads,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("format", choices=STORED_FORMATS)
    parser.add_argument("--mtp", action="store_true", help="drafts with the MTP head, and times only that")
    parser.add_argument("--check", action="store_true", help="starts a few layers, with the self-check; times nothing")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, which Triton's interpreter can run")
    args = parser.parse_args()
    prepare = partial(start, args.shape, STORED_FORMATS[args.format], mtp=args.mtp, check=args.check, tiny=args.tiny)
    case_seconds = math.inf if args.check or args.tiny else _CASE_SECONDS
    sys.exit(0 if run_cases(prepare, cases(args.mtp, args.check), case_seconds) else 1)


if __name__ == "__main__":
    main()
