"""Small inputs for the kernels that keep nothing in the cache. Each function gives the same results on any back end."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from engine.kernels.interface import Activation, Adjustment, Backend, Draw, Factors, Linear, Norm, Routing
from engine.kernels.quantized_format import Format, ScaleType
from engine.kernels.weight import Codes, Quantized, Weight, packable
from engine.token_lists import TokenBias

SIZE, VOCABULARY = 48, 9001
Outputs = dict[str, torch.Tensor]


def randoms() -> Callable[..., torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


def random_quantized(form: Format, outputs: int, inputs: int, seed: int = 0) -> Quantized:
    """With values of about 1 over the root of `inputs`."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << form.bits, (outputs, inputs), dtype=torch.uint8, generator=generator)
    largest = 448 if form.fp8 else max(map(abs, form.table)) if form.table else 1 << form.bits

    def factors(kind: ScaleType | None, span: int | None, size: float) -> torch.Tensor | None:
        values = (1 + torch.rand(outputs, -(-inputs // (span or inputs)), generator=generator)) * size
        return None if kind is None else values.to(getattr(torch, kind))

    scales = factors(form.scale, form.block, inputs**-0.5 / largest / (8 if form.fine_scale else 1))
    offsets = factors(form.offset, form.block, -(inputs**-0.5) / (16 if form.fine_offset else 2))
    fine = factors(form.fine_scale, form.group, 5), factors(form.fine_offset, form.group, 5)
    fields = codes & 0xFE if form.fp8 else codes, scales, offsets, *fine  # two odd codes of fp8 are NaN

    def read(start: int, stop: int) -> Codes:
        return Codes._make(None if field is None else field[start:stop] for field in fields)

    return Quantized(form, (outputs, inputs), read)


def packed(backend: Backend, weight: Weight, dtype: torch.dtype, gate: Activation | None = None) -> Linear:
    return backend.linear(packable([weight], dtype, backend.abilities.keeps_quantized), gate=gate)


def basics(backend: Backend, dtype: torch.dtype, vocabulary: int = VOCABULARY) -> Outputs:
    """What every model needs."""
    random, device = randoms(), backend.torch_device
    x, norm = random(3, SIZE).to(device), Norm((1 + random(SIZE) / 4).to(device), 1e-5)
    weight, bias = (random(2 * SIZE, SIZE) / 7).to(dtype), random(2 * SIZE)
    outputs = {
        "the norm": backend.norm(x, norm, add_to=x.clone()),
        "a linear layer": backend.linear(weight, bias)(x, norm, add_to=random(3, 2 * SIZE).to(device)),
        "the embeddings": backend.linear(weight).embed(torch.tensor([5, 0], dtype=torch.int32), 2.0),
    }
    gates: list[tuple[Activation, torch.Tensor | None]] = [("silu", None), ("gelu_tanh", bias)]
    outputs |= {f"the {gate} activation": backend.linear(weight, bias, gate)(x) for gate, bias in gates}

    logits = random(2, vocabulary + 3).to(device)
    rules = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (2.0, 0, 0.3, 0.0), (2.0, 9, 0.8, 0.3)]
    draws = [Draw(i % 2, *rule, 0x9E3779B97F4A7C15 * (i + 1) % 2**64) for i, rule in enumerate(rules)]
    even = np.full(vocabulary, 0b01010101, np.uint8)
    for less in (1.0, 99.0):  # token 2 gains 30 and is halved, and so wins unless it loses much
        adjustment = Adjustment(even, TokenBias.of({2: 30, 3: 99}), np.array([2]), 2.0, np.array([less]))
        draws.append(Draw(1, 0.0, 0, 1.0, 0.0, 0, adjustment))
    outputs["sampling"] = torch.tensor([token for token, _ in backend.draw(logits, vocabulary, draws)])
    scored = backend.score(logits, vocabulary, [0, 4], 2)()[1]
    outputs["logprobs"] = torch.tensor([scored.value, *(value for _, value in scored.top)])
    return outputs


def quantized(backend: Backend, dtype: torch.dtype, formats: Iterable[Format]) -> Outputs:
    """With few rows, whose sums are split, and with many."""
    random, outputs = randoms(), {}
    for form in formats:
        linear = packed(backend, random_quantized(form, SIZE, 512), dtype)
        results = [linear(random(rows, 512).to(backend.torch_device)) for rows in (2, 19)]
        outputs[f"a matrix in {form.name}"] = torch.cat(results)
        outputs[f"embeddings in {form.name}"] = linear.embed(torch.tensor([5, 0], dtype=torch.int32))
    return outputs


def experts(backend: Backend, dtype: torch.dtype, form: Format | None) -> Outputs:
    random, device = randoms(), backend.torch_device

    def matrix(outputs: int, seed: int, gate: Activation | None = None) -> Linear:
        return packed(
            backend, random_quantized(form, outputs, 32, seed) if form else random(outputs, 32) / 6, dtype, gate
        )

    pairs = [(matrix(64, seed, "silu"), matrix(32, 9 + seed)) for seed in range(3)]
    routed = backend.experts(pairs, Routing(3, 2), None)
    return {"experts": torch.cat([routed(random(rows, 32).to(device), random(rows, 3).to(device)) for rows in (1, 5)])}


def heads(backend: Backend, dtype: torch.dtype) -> Outputs:
    random, device = randoms(), backend.torch_device
    each = backend.head_linear([packed(backend, random(20, SIZE) / 7, dtype) for _ in range(2)], 4, paired=True)
    return {"the heads' own matrices": each(random(3, 2 * (SIZE + 4)).to(device), random(3, 4).to(device))}


def adapters(backend: Backend, dtype: torch.dtype) -> Outputs:
    random, device = randoms(), backend.torch_device
    factors = [[Factors(random(rank, SIZE) / 7, random(20, rank), 8, 0.5)] for rank in (3, 8)]
    add, out = backend.low_rank(factors, SIZE, SIZE, dtype), random(4, SIZE).to(device)
    backend.choose_adapters([1, -1, 0, 1])
    add(random(4, SIZE).to(device), None, out)
    return {"adapters": out}
