"""How the kernels' threads share work and memory, on made-up machines with many cores."""

import os
from pathlib import Path

import pytest
import torch

from config.topology import Core
from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.interface import Norm, Routing
from tests.engine.kernels.random_weights import NAMES, float_weights, mixture, random_weight

pytestmark = pytest.mark.usefixtures("one_torch_thread")
on_linux = pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="reads /proc")

ISA = _native.instruction_sets()[0]
MACHINES = {
    "16 equal": [Core(-1, 0, 1)] * 16,
    "two nodes": [Core(-1, 0, 1)] * 3 + [Core(-1, 1, 1)] * 2,
    "more nodes than panels": [Core(-1, node, 1) for node in range(9)],
    "fast and slow": [Core(-1, 0, 1024)] * 2 + [Core(-1, 0, 400)] * 4,
}


def backend_on(cores, isa=ISA):
    return CpuBackend(isa, len(cores), 0, cores=cores)


def with_new_threads(cores):
    before = set(os.listdir("/proc/self/task"))
    backend = backend_on(cores)
    return backend, sorted(map(int, set(os.listdir("/proc/self/task")) - before))


@pytest.mark.parametrize("cores", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_no_machine_changes_a_bit_of_a_linear_layer(isa, cores):
    torch.manual_seed(0)
    alone, team = CpuBackend(isa, 1, 0), backend_on(cores, isa)
    x, norm, floats = torch.randn(40, 768), Norm(torch.rand(768), 1e-6), torch.randn(1400, 768).bfloat16()
    weights = [(floats, None), (floats[:70], None), (floats, 8), (floats, 4), (floats.float(), None)]
    weights += [(random_weight(name, 420, inputs=768), None) for name in NAMES[::3]]
    for weight, bits in weights:
        for gate in None, "silu":
            expected, layer = alone.linear(weight, None, gate, bits)(x, norm), team.linear(weight, None, gate, bits)
            for rows in 1, 2, 5, 13, 40:
                assert torch.equal(layer(x[:rows], norm), expected[:rows])


@pytest.mark.parametrize("cores", MACHINES.values(), ids=MACHINES)
def test_no_machine_changes_a_bit_of_the_experts(cores):
    torch.manual_seed(0)
    weights, x, logits = float_weights(5, "silu", torch.bfloat16, 131, 75), torch.randn(9, 131), torch.randn(9, 5)
    alone, team = (
        mixture(backend, weights, "silu", Routing(5, 2), None, None)(x, logits)
        for backend in (CpuBackend(ISA, 1, 0), backend_on(cores))
    )
    assert torch.equal(team, alone)


@pytest.mark.parametrize(("threads", "rows", "tasks"), [(2, 1, 32), (16, 1, 64), (64, 1, 64), (64, 48, 256)])
def test_a_small_matrix_is_cut_finer_for_more_threads(threads, rows, tasks):
    """The portable kernels' panel has 8 columns, and their tile 6 rows."""
    backend, tally = CpuBackend("portable", threads, 0), _native.Tally()
    layer = backend.linear(torch.randn(512, 64))
    backend.device.rehearse(tally)
    layer(torch.randn(rows, 64))
    assert (tally.calls, tally.tasks) == ((1, tasks) if rows == 1 else (2, 32 + tasks))


@on_linux
def test_each_helper_is_pinned_to_its_core_and_the_caller_is_left_free():
    allowed = os.sched_getaffinity(0)
    cpus = [min(allowed), max(allowed), min(allowed)]
    _backend, helpers = with_new_threads([Core(cpu, 0, 1) for cpu in cpus])
    assert [os.sched_getaffinity(thread) for thread in (0, *helpers)] == [allowed, {cpus[1]}, {cpus[2]}]


@on_linux
def test_a_thread_is_the_first_to_touch_its_share_of_the_weights():
    def faults():
        stats = (Path(f"/proc/self/task/{thread}/stat").read_text() for thread in helpers)
        return torch.tensor([int(stat.rpartition(")")[2].split()[7]) for stat in stats])

    backend, helpers = with_new_threads([Core(-1, 0, 1), Core(-1, 0, 1), Core(-1, 1, 2), Core(-1, 1, 4)])
    weight = torch.ones(4096, 2048)
    before = faults()
    backend.linear(weight)
    shares = (faults() - before) * os.sysconf("SC_PAGE_SIZE") / weight.nbytes
    assert shares.tolist() == pytest.approx([0.25, 0.25, 0.5], abs=0.03)
