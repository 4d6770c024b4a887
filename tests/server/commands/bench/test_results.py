from xml.etree import ElementTree

import pytest

from benchmarks import chart, results
from benchmarks.machine import Machine, Shape, limit
from server.commands.bench.workloads import STANDARD

MACHINE = Machine(read_gb_s=60, float32_gflops=460, bfloat16_gflops=923, int8_gops=1846)
SMOL_360M = Shape(layer_weights=314_572_800, head_weights=47_185_920, attention_width=32 * 960)


def measured(server, *speeds, precision="16-bit", gave_up=False):
    return [results.Measurement("", "m", precision, "solo", server, s, gave_up, MACHINE, SMOL_360M) for s in speeds]


def test_the_limits_agree_with_figures_worked_out_separately():
    limits = [limit(MACHINE, SMOL_360M, "16-bit", workload) for workload in STANDARD.values()]
    assert limits == pytest.approx([83, 649, 649, 1222, 655, 863, 83], rel=0.01)
    assert limit(MACHINE, SMOL_360M, "int8", STANDARD["solo"]) == pytest.approx(166, rel=0.01)


def test_the_table_holds_medians_and_the_ratio_to_the_better_peer(tmp_path):
    rounds = measured("Octavo", 90, 60, 10) + measured("OpenVINO", 40) + measured("llama.cpp", 20, gave_up=True)
    for measurement in rounds:
        results.append(tmp_path / "run", measurement)
    table = results.markdown(results.read(tmp_path / "run"))
    assert table.endswith("| 16-bit | solo | 60.0 | 40.0 | below 20.0 | 1.50 | 83 | 72% | 1 |")


def test_int4_is_compared_with_llama_cpp_alone():
    speeds = {"Octavo": 60, "OpenVINO": 50, "llama.cpp": 20}
    rounds = [each for server, speed in speeds.items() for each in measured(server, speed, precision="int4")]
    assert results.cells(rounds, "m")[0].ratio == "3.00"


@pytest.mark.parametrize(("bound", "shown"), [(10, "20.0"), (25, "below 25.0"), (40, "below 30.0")])
def test_a_median_is_a_bound_only_where_an_abandoned_round_could_lower_it(bound, shown):
    assert str(results.Speed.median(measured("OpenVINO", 20, 30) + measured("OpenVINO", bound, gave_up=True))) == shown


def test_the_charts_bars_are_in_proportion():
    picture = chart.draw("a<b", results.cells(measured("Octavo", 60) + measured("OpenVINO", 20), "m"))
    *_, ours, theirs = (float(bar.get("width")) for bar in ElementTree.fromstring(picture).findall("{*}rect"))
    assert ours / theirs == pytest.approx(3, rel=0.01)
