"""The runner behind `make test-gpu`, with shell commands as its stages and plain functions as their cases."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import FAILURES, LOG, SUMMARY, RunFiles
from benchmarks.gpu.stages import InTurn, Stage, StageRunner, Together, only, stages_of

ROOT = Path(__file__).parents[2]


@pytest.fixture
def files(tmp_path):
    return RunFiles(tmp_path / "out")


def shell(name, script, seconds=1):
    return Stage(name, seconds, ["sh", "-c", script])


def python(code):
    return Stage("python", 1, [sys.executable, "-c", code], {"PYTHONPATH": str(ROOT)})


def run(files, part, seconds=600):
    return StageRunner(files).run(part, time.monotonic() + seconds)


def statuses(files):
    return {result.case or result.stage: result.status for result in files.results()}


def test_a_stage_that_fails_crashes_hangs_or_is_missing_skips_no_other(files):
    stages = [
        shell("fails", "echo its last words; exit 3", seconds=0.001),
        shell("crashes", "kill -KILL $$", seconds=0.001),
        Stage("missing", 0.001, ["/no/such/program"]),
    ]
    assert not run(files, InTurn([shell("hangs", "sleep 600", seconds=0.5), shell("first", "true", 300), *stages]))
    outcomes = {"hangs": "out of time", "first": "passed", "fails": "failed", "crashes": "failed", "missing": "failed"}
    assert statuses(files) == outcomes
    assert "its last words" in (files.folder / FAILURES).read_text()
    assert "fails: its last words" in (files.folder / LOG).read_text()
    summary = (files.folder / SUMMARY).read_text()
    assert "exited with 3" in summary and "signal 9" in summary and "OUT OF TIME" in summary


def test_unused_time_passes_on_to_the_next_stage(files):
    assert run(files, InTurn([shell("first", "true", 1), shell("second", "true", 2), shell("third", "true", 1)]), 4000)
    assert [result.figures["limit"] for result in files.results()] == pytest.approx([1000, 3000, 4000], abs=100)


def test_stages_that_run_together_can_wait_for_each_other(files, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert run(files, Together([shell("reads", f"cat {pipe}"), shell("writes", f"echo > {pipe}")]), 60)


def test_a_stage_leaves_no_process_behind_even_one_that_ignores_sigterm(files, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reading = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert run(files, shell("leaves", f"trap '' TERM; exec 3>{pipe}; sleep 600 &"))
    assert os.read(reading, 1) == b""  # it would raise while a writer lives


def test_a_second_run_appends_to_the_files_and_sums_up_only_itself(files):
    run(files, shell("earlier", "false"))
    again = RunFiles(files.folder)
    assert run(again, shell("later", "true"))
    assert list(statuses(files)) == ["earlier", "later"] and "earlier" not in again.write_summary()


def test_a_case_that_raises_crashes_or_hangs_loses_only_itself(files):
    code = """
import os, sys, time
from benchmarks.gpu.cases import run_cases
cases = {
    "raises": lambda _: 1 / 0,
    "crashes": lambda _: os.kill(os.getpid(), 9),
    "hangs": lambda _: time.sleep(600),
    "works": lambda prepared: {"bandwidth_share": prepared},
}
sys.exit(0 if run_cases(lambda: 0.25, cases, case_seconds=1) else 1)
"""
    assert not run(files, python(code))
    expected = {"raises": "failed", "crashes": "failed", "hangs": "failed", "works": "passed", "python": "failed"}
    assert statuses(files) == expected
    summary = files.write_summary()
    assert "works: bandwidth 25.0%" in summary and "ZeroDivisionError" in summary and "within 1 s" in summary


def test_cases_whose_start_fails_are_reported_as_skipped(files):
    code = "from benchmarks.gpu.cases import run_cases; assert not run_cases(lambda: 1 / 0, {'never': dict})"
    assert run(files, python(code))
    assert statuses(files) == {"start": "failed", "never": "skipped", "python": "passed"}


def test_stages_are_chosen_by_their_names_or_by_the_part_before_the_slash():
    everything = Plan(rehearse=False, build=True).stages(cpus=16, card_gib=78)
    chosen = only(everything, ["cpu", "models/qwen3.5-9b-q4_k"])
    assert [stage.name for stage in stages_of(chosen)] == ["cpu/build", "models/qwen3.5-9b-q4_k", "cpu/steps"]


def test_an_unknown_stage_is_refused_with_the_names_of_all(tmp_path):
    environment = os.environ | {"STAGES": "kernals", "OUT": str(tmp_path)}
    command = [ROOT / "tests/cuda/on_gpu.sh", sys.executable]
    refused = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert refused.returncode == 2 and "no stage kernals" in refused.stderr and "racecheck" in refused.stderr
