"""Starts real engines on the stand-in for a GPU, and counts what their steps launch and compile.

python -m tests.cuda.budget.serving launches|late dense|experts|hybrid|hybrid-experts 90 [--compile]
"""

import argparse
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import structlog.testing
import torch

from engine.kernels.weight import Quantized
from engine.messages import Submit
from engine.startup import self_check
from tests.cuda.budget.models import DENSE, EXPERTS, HYBRID, HYBRID_EXPERTS, write_adapter, write_model
from tests.cuda.budget.stand_in import standing_in
from tests.engine.adapters import with_adapters
from tests.engine.harness import generate, make_engine
from tests.engine.simulation import make_sampling

MODELS = {"dense": DENSE, "experts": EXPERTS, "hybrid": HYBRID, "hybrid-experts": HYBRID_EXPERTS}
PROMPT_TOKENS = 100
_SAMPLINGS = [
    {},
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 1.0, "top_k": 1, "logprobs": 0},
    {"logprobs": 20},
    {"logprobs": 1, "prompt_logprobs": 16},
    {"repetition_penalty": 1.1},
    {"frequency_penalty": 0.5, "logit_bias": {7: 2.0}},
    {"min_tokens": 2, "stop_token_ids": [9]},
    {"temperature": 1.0, "n": 3},
]


class Launches(NamedTuple):
    """What a model's steps launch."""

    layer: Counter  # the kernels of one layer in a step of one row, by name
    step: int  # the kernels of such a step, with as many of that layer as the published model has layers
    prompt_step: int  # the host's launches in a step that also has a prompt, where a graph's replay is one


@contextmanager
def _device(capability, compiles):
    """Gives the stand-in and a folder for models.

    Only the first rows of each matrix are packed, since nothing reads them. The self-check could not pass, so it is
    left out, and a kernel that it alone would have compiled counts as late.
    """
    checks = {name: lambda *_, **__: None for name in vars(self_check) if name.startswith("check_")}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Quantized, "starts", range(0, 32, 32)),
        patch.multiple(self_check, **checks),
        structlog.testing.capture_logs(),
        standing_in(capability, compiles) as device,
    ):
        yield device, Path(folder)


def _engine(path, **settings):
    engine = make_engine(path, device="cuda", dtype="bfloat16", threads=1, max_model_len=8192, **settings)
    assert engine.backend.name == "cuda"
    return engine


def count_launches(model, capability):
    """Counts a layer as the difference between the model with two of them and with one.

    For a hybrid those are gated delta layers, which take a launch more than the one with attention that follows them.
    """
    model = model._replace(experts=min(model.experts, 16))  # more take longer to load, and launch nothing more
    others = 1 if model.hybrid else 0
    with _device(capability, compiles=False) as (device, folder):
        one_row, one_prompt = _two_steps(device, write_model(folder, model, others + 1))
        two_row, two_prompt = _two_steps(device, write_model(folder, model, others + 2))
    layer = two_row - one_row
    return Launches(
        layer=layer,
        step=one_row.total() + (model.layers - 1) * layer.total(),
        prompt_step=one_prompt + (model.layers - 1) * (two_prompt - one_prompt),
    )


@torch.inference_mode()
def _two_steps(device, path):
    """Returns the kernels of a step of one row, and the host's launches in a step that has a prompt too."""
    engine = _engine(path, speculative="off", max_num_seqs=2, max_num_batched_tokens=128)
    engine.receive(Submit(0, [5, 6, 7], make_sampling(max_tokens=20)))
    for _ in range(4):
        engine.step()
    before = device.kernels.copy()
    engine.step()
    kernels = device.kernels - before

    engine.receive(Submit(1, list(range(10, 10 + PROMPT_TOKENS)), make_sampling(max_tokens=20)))
    most = 0
    for _ in range(3):  # the prompt may begin a step late
        launches = device.host_launches
        engine.step()
        most = max(most, device.host_launches - launches)
    return kernels, most


def late_compilations(model, capability, compiles):
    """Returns what is compiled or captured after `ready`, under a varied load and the default settings.

    The dense model has two adapters, the hybrid drafts with its MTP head, and all draft from n-grams.
    """
    with _device(capability, compiles) as (device, folder):
        path = write_model(folder, model, 2 if model.hybrid else 1)
        adapters = [write_adapter(folder, path, rank) for rank in (8, 64)] if model is DENSE else []
        engine = _engine(path, fit=with_adapters(*adapters))
        engine.ready()
        assert device.compiled and device.captures
        device.compiled.clear()
        device.captures = 0
        for requests in _load(model, len(adapters)):
            replies = generate(engine, requests)
            assert all(reply.finish == "length" for reply in replies), replies
        assert engine.stats().draft_tokens and engine.stats().accepted_draft_tokens
        return device.compiled + ["a graph"] * device.captures


def serve_compiled(model, capability):
    """Serves a few requests in narrow steps through Triton's real compiler and launcher. Returns their launches."""
    with _device(capability, compiles=True) as (device, folder):
        engine = _engine(write_model(folder, model, 1), speculative="off", max_num_seqs=4, max_num_batched_tokens=16)
        replies = generate(engine, [([5, 6, 7], {"max_tokens": 3} | sampling) for sampling in _SAMPLINGS])
        assert all(reply.finish == "length" for reply in replies), replies
        return device.kernels.total()


def _load(model, adapters):
    """Yields lists of requests to be served together."""

    def request(number, length, sampling=None, lowest=1):
        """Its tokens differ from any other's. Those of 0 are what the stand-in draws, so that drafts are accepted."""
        prompt = [lowest + (number + 7 * at) % 1000 for at in range(length)]
        fields = {"max_tokens": 6 + number % 4, "adapter": number % (adapters + 1) - 1}
        return prompt, fields | (sampling or {})

    for number, length in enumerate([1, 2, 15, 16, 17, 33, 64, 65, 300, 2500]):
        yield [request(number, length)]
    for number, sampling in enumerate(_SAMPLINGS, 20):
        yield [request(number, 5, sampling)]
    for lowest in range(0, model.vocabulary - 1000, 32768):  # which decides the part that an MTP head drafts from
        yield [request(40, 20, lowest=lowest)]
    yield [([0] * 40, {"max_tokens": 24})]
    for count in (2, 3, 16, 17, 70):
        numbers = range(10 * count, 11 * count)
        yield [request(number, 1 + number % 9, _SAMPLINGS[number % len(_SAMPLINGS)]) for number in numbers]
    yield [request(900, 3, {"max_tokens": 16}), request(901, 700), request(9, 2501)]  # the last is cached


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", choices=["launches", "late"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("capability", type=int)
    parser.add_argument("--compile", action="store_true", help="really compile and launch each kernel")
    asked = parser.parse_args()
    model = MODELS[asked.model]
    if asked.count == "launches":
        found = count_launches(model, asked.capability)
        print(f"{found.layer.total()} for each layer: {dict(found.layer)}")
        if not model.hybrid:
            print(f"{found.step} in a step of one row, and {found.prompt_step} by the host in a step with a prompt")
    else:
        print("\n".join(late_compilations(model, asked.capability, asked.compile)) or "Nothing is compiled late.")


if __name__ == "__main__":
    main()
