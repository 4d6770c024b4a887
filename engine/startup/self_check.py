"""Compares the kernels and the graphs that a model needs with the reference back end, before anything is served."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from msgspec.structs import replace

from config.errors import first_line
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.interface import Backend
from engine.kernels.reference.backend import ReferenceBackend
from engine.models.layers.attention import Attention
from engine.models.layers.dense_and_experts import DenseAndExperts
from engine.models.layers.experts import Experts
from engine.models.layers.latent_attention import LatentAttention
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.startup.checks import rows
from engine.startup.checks.mixers import Mixer, Steps, take_steps

GRAPH_ROWS = 4
# The most that a row may be off, as a share of its largest value. Rounding stays well below, and faults far above.
_TOLERANCES = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 5e-2}
_INT8_TOLERANCE = 5e-2
# Each step is a list of chunks: the sequence's number, the first position and the count of tokens.
_PROMPTS = [(0, 0, 2), (1, 0, 3), (2, 0, 31)]
# A row that is long enough to be split. Then rows that replay one graph across a block's end, and with a draft.
_LONG_ROW: Steps = [_PROMPTS, [(0, 288, 1), (2, 31, 2)]]
_DECODES: Steps = [_PROMPTS, [(0, 2, 1), (1, 3, 1), (2, 31, 1)], [(2, 32, 2), (0, 3, 1)]]
# A state also has to take a draft back.
_STATES: Steps = [[(0, 0, 5), (1, 0, 1)], [(0, 5, 3), (1, 1, 1)], [(1, 2, 1), (0, 7, 2)]]

Run = Callable[[Backend], rows.Outputs]


def check_kernels(backend: CudaBackend, spec: ModelSpec, precision: Precision) -> str | None:
    """What is wrong with the kernels that nothing can stand in for, or None."""
    runs = list(runs_without_cache(spec, precision))
    for mixer in _stateful_mixers(spec):
        runs.append(partial(take_steps, mixer=mixer, precision=precision, steps=_STATES, replay=False))
    return _compare(runs, backend, _TOLERANCES[precision.dtype])


def check_attention(backend: CudaBackend, spec: ModelSpec, precision: Precision) -> str | None:
    """What is wrong with the back end's attention, or None."""
    return _check_mixers(backend, precision, [(each, _LONG_ROW) for each in _attentions(spec)], replay=False)


def check_graphs(backend: CudaBackend, spec: ModelSpec, precision: Precision) -> str | None:
    """What is wrong with the replay of steps from graphs, or None."""
    cases = [(mixer, _DECODES) for mixer in _attentions(spec)]
    cases += [(mixer, _STATES) for mixer in _stateful_mixers(spec)]
    return _check_mixers(backend, precision, cases, replay=True)


def runs_without_cache(spec: ModelSpec, precision: Precision) -> Iterator[Run]:
    """A run for each of the model's kernels that keeps nothing in the cache."""
    dtype = getattr(torch, precision.dtype)
    formats = list(dict.fromkeys(each.format for each in spec.stored))
    yield partial(rows.basics, dtype=dtype, vocabulary=max(16, min(spec.vocab_size, rows.VOCABULARY)))
    yield partial(rows.quantized, dtype=dtype, formats=formats)
    if any(isinstance(kind, Experts | DenseAndExperts) for kind in spec.kinds):
        yield partial(rows.experts, dtype=dtype, form=next(iter(formats), None))
    if any(isinstance(kind, LatentAttention) for kind in spec.kinds):
        yield partial(rows.heads, dtype=dtype)
    if spec.adapters:
        yield partial(rows.adapters, dtype=dtype)


def _attentions(spec: ModelSpec) -> list[Mixer]:
    """One attention layer of each shape. A layer that only reads another's keys has no kernel of its own."""
    by_shape: dict[tuple[int, int, int], Mixer] = {}
    for each in spec.attentions:
        if isinstance(each, Attention) and each.source is None:
            by_shape[each.heads, each.kv_heads, each.head_size] = replace(each, window=None)
    latent = dict.fromkeys(each for each in spec.attentions if isinstance(each, LatentAttention))
    return [*by_shape.values(), *latent]


def _stateful_mixers(spec: ModelSpec) -> list[Mixer]:
    """Each distinct convolution or recurrent layer."""
    mixers = dict.fromkeys(layer.mixer for layer in spec.layers)
    return [each for each in mixers if isinstance(each, Mixer) and not isinstance(each, Attention | LatentAttention)]


def _check_mixers(
    backend: CudaBackend, precision: Precision, cases: list[tuple[Mixer, Steps]], replay: bool
) -> str | None:
    tolerance = _TOLERANCES[precision.dtype]
    if precision.int8_cache:
        tolerance = max(tolerance, _INT8_TOLERANCE)
    runs = (partial(take_steps, mixer=mixer, precision=precision, steps=steps, replay=replay) for mixer, steps in cases)
    return _compare(runs, backend, tolerance)


def _compare(runs: Iterable[Run], backend: CudaBackend, tolerance: float) -> str | None:
    """Describes the first run that fails or differs from the reference back end, if any does."""
    for run in runs:
        expected = run(ReferenceBackend())
        try:
            found = {name: output.cpu() for name, output in run(backend).items()}
        except Exception as error:  # such as Triton finding no C compiler
            return first_line(error)
        for name, right in expected.items():
            allowed = tolerance * right.abs().amax(-1, keepdim=True) if right.is_floating_point() else 0
            if not ((found[name] - right).abs() <= allowed).all():
                return f"the result of {name} differs from the reference"
    return None
