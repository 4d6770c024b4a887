"""`make gpu-budget` counts rightly, and fails over a limit. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cuda.budget.limits import Count, faults, table, worst
from tests.cuda.budget.torch_launches import TorchLaunches


@pytest.fixture(scope="module")
def probes():
    """It takes a process, since the interpreter is chosen at import."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.budget.probes"]
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))


def test_a_turn_of_the_loop_takes_its_tile_of_weights_whatever_else_the_tensor_cores_do(probes):
    assert probes["weights"] == {
        "plain": 64 * 64 / 128,  # outputs by inputs, over the threads
        "wgmma": 64 * 64 / 128,
        "split": 64 * 64 / 128,
        "unrolled": 64 * 128 / 128,
        "multiplied twice": 64 * 64 / 128,
        "repeated by warps": 16 * 64 / 128,
    }


def test_a_split_is_found_whether_a_program_or_the_loop_begins_it(probes):
    assert probes["splits"] == {"whole": [4096], "by programs": [1024], "in the loop": [1024]}


def test_a_sum_has_another_tree_in_more_warps_and_a_maximum_has_none(probes):
    assert probes["trees"] == {"one warp": ["rrlllllrrr"], "four warps": ["rrlllllwwr"]}


@torch.inference_mode()
def test_torch_launches_for_what_writes_and_not_for_views_or_allocations():
    x = torch.ones(2, 4)
    launched = []
    with TorchLaunches(launched.append):
        x.new_empty(1 << 20)[:8].view(2, 4).contiguous().float().add_(x.T.T).half().softmax(1)
    assert launched == ["torch.add_", "torch._to_copy", "torch._softmax"]


def test_only_a_count_over_its_limit_fails_and_the_worst_architecture_is_reported():
    counts = [
        Count("launches_per_layer", "dense", 86, 10, limit=10),
        Count("launches_per_layer", "dense", 90, 11, limit=10, details=("the kernels",)),
        Count("registers", "AWQ", 86, 250),
    ]
    assert faults(counts) == ["Launches per layer, dense on sm_90: 11 is over the limit of 10\n    the kernels"]
    assert worst(counts) == {"launches_per_layer": {"dense": 11}, "registers": {"AWQ": 250}}
    assert table(counts)[2].split() == ["dense", "10", "11", "11", "10"]
