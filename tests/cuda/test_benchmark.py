"""The GPU benchmark, at its toy shape."""

import re

import pytest
import torch

from benchmarks import gpu
from engine.models.parameter_count import weight_bytes
from engine.models.precision import Precision


def test_the_benchmark_prints_each_figure_beside_its_aim(unchecked, capsys):
    """A toy shape reads a few kilobytes in a launch, so it cannot come near any device's bandwidth."""
    with torch.inference_mode():
        gpu.main(["--tiny"])
    printed = capsys.readouterr().out
    verdicts = dict(re.findall(r"\d%? +aim (\S+) +(\w+)", printed))
    assert len(re.findall(r"1 rows +\d+ us", printed)) == 11
    assert list(verdicts) == ["80.0%", "3.00", "75.0%"] and verdicts["80.0%"] == verdicts["75.0%"] == "MISSED"


@pytest.mark.parametrize(("value", "verdict"), [(0.799, "MISSED"), (0.8, "met")])
def test_an_aim_is_met_from_its_own_value_up(capsys, value, verdict):
    gpu.report("share", value, 0.8, ".1%")
    assert capsys.readouterr().out.split()[-1] == verdict


def test_the_full_shape_is_that_of_llama_3_8b():
    parameters, norms = 8_030_261_248, 65 * 4096  # the norms are held in float32
    assert weight_bytes(gpu.FULL.spec, Precision("bfloat16", None, False)) == 2 * parameters + 2 * norms
