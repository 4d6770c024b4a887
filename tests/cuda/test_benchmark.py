"""The GPU benchmark, at its toy shape."""

import re

import torch

from benchmarks import gpu
from engine.models.precision import Precision


def test_the_benchmark_prints_each_figure_beside_its_aim(unchecked, capsys):
    with torch.inference_mode():
        gpu.main(["--tiny"])
    assert re.findall(r"\d%? +aim (\S+) +(?:met|MISSED)", capsys.readouterr().out) == ["80.0%", "3.00", "75.0%"]


def test_the_full_shape_is_that_of_llama_3_8b():
    parameters, norms = 8_030_261_248, 65 * 4096  # the norms are held in float32
    assert gpu.FULL.spec.weight_bytes(Precision("bfloat16", None, False)) == 2 * parameters + 2 * norms
