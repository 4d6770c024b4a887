"""Quantized matrices, experts, heads' own matrices and adapters in Triton, against the reference back end."""

from dataclasses import replace

import pytest
import torch

from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.matrices.products import grouped
from engine.kernels.interface import Factors, Norm, Routing
from engine.kernels.reference.backend import ReferenceBackend
from engine.kernels.weight import packable
from engine.models.checkpoints.gguf.formats import FORMATS
from engine.startup.checks.rows import random_quantized
from tests.engine.kernels.formats import BY_NAME
from tests.engine.kernels.random_weights import gguf_weight

EVERY_FORMAT = {form.name: form for form in FORMATS.values()} | BY_NAME
TYPES = {torch.float32: 1e-5, torch.float16: 4e-3} | ({torch.bfloat16: 3e-2} if torch.cuda.is_available() else {})
reference = ReferenceBackend()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def both(backend, parts, dtype=torch.float32, **options):
    return [each.linear(packable(parts, dtype, each is backend), **options) for each in (backend, reference)]


def assert_near(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert ((found.cpu().float() - expected).abs() <= tolerance * expected.abs().amax()).all()


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_quantized_matrix_keeps_its_values_and_its_size(backend, device, name):
    form, inputs = EVERY_FORMAT[name], 333 if name in BY_NAME else 512
    weight = random_quantized(form, 70, inputs)
    ours, theirs = both(backend, [weight])
    tokens = torch.tensor([69, 0, 33], dtype=torch.int32)
    assert_near(ours.embed(tokens, 2.0), theirs.embed(tokens, 2.0), 1e-6)
    x = torch.randn(3, inputs)
    assert_near(ours(x.to(device)), theirs(x))
    assert 0 <= ours.parts[0].data.nbytes - 70 * form.row_bytes(inputs) + 70 * 2 < 70 * 2 + 6 * 16


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"])
def test_the_smallest_types_keep_the_values_that_the_gguf_library_reads(backend, name):
    weight, values = gguf_weight(name, 3, 512)
    assert torch.equal(backend.linear(weight).embed(torch.arange(3, dtype=torch.int32)).cpu(), values)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 17, 70])
def test_parts_in_several_formats_and_orders_take_a_norm_a_bias_and_a_gate(card, device, dtype, rows):
    backend, ordered = CudaBackend(card, 0, 4, dtype=dtype), random_quantized(BY_NAME["zero points"], 30, 256)
    parts = [random_quantized(FORMATS["Q4_K"], 40, 256), replace(ordered, order=torch.randperm(256).int())]
    ours, theirs = both(backend, [*parts, torch.randn(10, 256) / 16], dtype, bias=torch.randn(80), gate="silu")
    x, weight = torch.randn(rows, 256), 1 + torch.randn(256) / 4
    found = ours(x.to(device), Norm(weight.to(device), 1e-5))
    assert found.shape == (rows, 40)
    if rows:
        assert_near(found, theirs(x, Norm(weight, 1e-5)), TYPES[dtype])


def test_a_quantized_head_gives_its_leading_outputs_and_ordered_embeddings_their_own_columns(backend, device):
    weight = replace(random_quantized(FORMATS["Q5_0"], 150, 64), order=torch.randperm(64).int())
    (ours, theirs), x, tokens = both(backend, [weight]), torch.randn(2, 64), torch.arange(20, dtype=torch.int32)
    assert_near(ours.leading(70)(x.to(device)), theirs(x)[:, :70])
    assert_near(ours.embed(tokens), theirs.embed(tokens))


@pytest.mark.parametrize("seed", range(20))
def test_every_row_with_a_matrix_is_in_exactly_one_tile_of_that_matrix(device, seed):
    torch.manual_seed(seed)
    count, rows = int(torch.randint(1, 9, ())), int(torch.randint(1, 300, ()))
    matrices = torch.randint(-1, int(torch.randint(count, ())) + 1, (rows,))
    tiles, order, size = grouped(matrices.to(device), count)
    found = [(row, own) for own, first, end in tiles.tolist() for row in order[first : min(end, first + size)].tolist()]
    assert sorted(found) == [(row, own) for row, own in enumerate(matrices.tolist()) if own >= 0]


ROUTINGS = {
    "plain": (Routing(5, 2), "silu"),
    "grouped": (Routing(6, 2, "sigmoid", groups=3, kept_groups=2, scale=1.5), "clamped_silu"),
    "ungated": (Routing(3, 1, normalize=False), "relu2"),
}


@pytest.mark.parametrize("rows", [1, 9, 100])
@pytest.mark.parametrize("name", ROUTINGS)
def test_experts_in_mixed_formats_match_and_never_wait_for_the_device(backend, device, monkeypatch, name, rows):
    (routing, gate), inner = ROUTINGS[name], 32
    pairs = []
    for expert in range(routing.experts):
        first = random_quantized(FORMATS["Q4_0" if expert % 2 else "MXFP4"], inner, 64, expert)
        up = [first] if gate == "relu2" else [first, torch.randn(inner, 64) / 8]
        down = both(backend, [torch.randn(64, inner) / 6], bias=torch.randn(64))
        pairs.append((both(backend, up, bias=torch.randn(inner * len(up)), gate=gate), down))
    extras = torch.randn(routing.experts), torch.rand(routing.experts)
    ours = backend.experts([(up[0], down[0]) for up, down in pairs], routing, *(each.to(device) for each in extras))
    theirs = reference.experts([(up[1], down[1]) for up, down in pairs], routing, *extras)
    inputs = torch.randn(rows, 64), torch.randn(rows, routing.experts + 1), torch.randn(rows, 64), torch.randn(rows, 64)
    on_device = [each.to(device, copy=True) for each in inputs]
    with monkeypatch.context() as patched:
        for waits in ("tolist", "item", "nonzero", "__bool__", "__int__", "__index__"):
            patched.setattr(torch.Tensor, waits, None)
        found = ours(*on_device)
    assert_near(found, theirs(*inputs))


@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize(("rotary", "paired"), [(0, False), (6, False), (6, True)])
def test_each_head_takes_its_own_matrix_and_its_rotated_part_follows(backend, device, rows, rotary, paired):
    heads = [both(backend, [torch.randn(21, 15)]) for _ in range(3)]
    ours, theirs = (
        each.head_linear(own, rotary, paired)
        for each, own in zip((backend, reference), zip(*heads, strict=True), strict=True)
    )
    x, rotation = torch.randn(rows, 3 * (15 + rotary)), torch.randn(rows, rotary) if rotary else None
    found = ours(x.to(device), rotation.to(device) if rotary else None)
    assert found.shape == (rows, 3 * (21 + rotary))
    if rows:
        assert_near(found, theirs(x, rotation))


@pytest.mark.parametrize("rows", [1, 40, 300])
def test_each_row_gets_its_own_adapter_whatever_their_ranks_and_columns(backend, device, rows):
    def pair(rank, column, width):
        return Factors(torch.randn(rank, 52), torch.randn(width, rank), column, 0.3)

    adapters = [[pair(4, 0, 30), pair(9, 40, 35)], [], [pair(20, 0, 30)], [pair(2, 0, 75)]]
    ours, theirs = (each.low_rank(adapters, 52, 75, torch.float32) for each in (backend, reference))
    for _ in range(2):  # the second mix replaces the first
        chosen, x, expected = torch.randint(-1, 4, (rows,)).tolist(), torch.randn(rows, 52), torch.randn(rows, 75)
        found, weight = expected.to(device, copy=True), torch.rand(52)
        backend.choose_adapters(chosen), reference.choose_adapters(chosen)
        ours(x.to(device), Norm(weight.to(device), 1e-5), found), theirs(x, Norm(weight, 1e-5), expected)
        assert_near(found, expected)
