"""The files of a run. Each stage's processes append to them as they go, so a run that is cut off keeps its results."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

VERSION = 1
RESULTS = "results.jsonl"
FAILURES = "failures.txt"
LOG = "log.txt"
SUMMARY = "summary.txt"
# These tell a stage's processes where to write, and under which name. Without them, results are only printed.
FOLDER_VARIABLE = "GPU_RUN_FOLDER"
STAGE_VARIABLE = "GPU_RUN_STAGE"

_FAILURE_CHARACTERS = 6000  # that are kept of its beginning, and as many of its end
_LISTED_FAILURES = 12  # in the summary
_UNREMARKABLE = "passed", "noted"

Status = Literal["passed", "failed", "skipped", "out of time", "noted"]  # the last is for figures that are no case


class Result(NamedTuple):
    """What came of one case. A stage's own outcome has no case."""

    stage: str
    case: str | None
    status: Status
    figures: dict[str, Any]

    def __str__(self) -> str:
        parts = [_figure_text(name, value) for name, value in self.figures.items()]
        if self.status not in _UNREMARKABLE or not parts:
            parts.insert(0, self.status)
        return f"{self.case or self.stage}: {', '.join(parts)}"


def _figure_text(name: str, value: object) -> str:
    if isinstance(value, float):
        if name.endswith("_share"):
            return f"{name.removesuffix('_share')} {value:.1%}"
        return f"{name} {value:,.0f}" if value >= 1000 else f"{name} {value:.3g}"
    return f"{name} {value}"


class RunFiles:
    """The folder of a run, to which any number of processes and threads can append."""

    def __init__(self, folder: Path) -> None:
        """Earlier runs in the same folder are kept, but not read."""
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / RESULTS
        self._first_byte = path.stat().st_size if path.exists() else 0

    def append(self, name: str, text: str) -> None:
        with (self.folder / name).open("ab", buffering=0) as file:  # one write, which no other can split
            file.write(text.encode(errors="replace"))

    def add(self, result: Result) -> None:
        self.append(RESULTS, json.dumps({"version": VERSION} | result._asdict()) + "\n")

    def add_detail(self, title: str, detail: str) -> None:
        """Keeps a failure's traceback or output."""
        if len(detail) > 2 * _FAILURE_CHARACTERS:
            detail = f"{detail[:_FAILURE_CHARACTERS]}\n[...]\n{detail[-_FAILURE_CHARACTERS:]}"
        self.append(FAILURES, f"=== {title}\n{detail.rstrip()}\n\n")

    def results(self) -> list[Result]:
        """This run's results so far."""
        with (self.folder / RESULTS).open("a+b") as file:
            file.seek(self._first_byte)
            lines = [json.loads(line) for line in file if line.endswith(b"\n")]
        return [Result(*(line[field] for field in Result._fields)) for line in lines]

    def write_summary(self) -> str:
        """Writes the summary of this run so far, and returns it."""
        text = summary(self.results())
        (self.folder / SUMMARY).write_text(text, errors="replace")
        return text


def record(case: str, status: Status = "passed", /, **figures: object) -> None:
    """Prints a result of this process's stage, and saves it. A figure whose name ends in `_share` is a fraction."""
    result = Result(os.environ.get(STAGE_VARIABLE, ""), case, status, figures)
    if folder := os.environ.get(FOLDER_VARIABLE):
        RunFiles(Path(folder)).add(result)
    if figures:
        print(result, flush=True)


def record_failure(case: str, reason: str, detail: str = "") -> None:
    """Records that a case failed, with one line of its reason and all of its `detail`."""
    record(case, "failed", reason=reason.strip().partition("\n")[0][:200])
    if folder := os.environ.get(FOLDER_VARIABLE):
        RunFiles(Path(folder)).add_detail(f"{os.environ.get(STAGE_VARIABLE, '')}: {case}", detail or reason)
    else:
        print(detail, flush=True)


def summary(results: list[Result]) -> str:
    """Each stage's figures, the first failures, and last what came of each stage."""
    cases = [each for each in results if each.case is not None]
    lines = []
    for stage in dict.fromkeys(each.stage for each in cases):
        if figures := [each for each in cases if each.stage == stage and each.status in _UNREMARKABLE and each.figures]:
            lines += [stage, *(f"  {each}" for each in figures)]
    if failures := [each for each in cases if each.status == "failed"]:
        lines.append(f"Failed cases: {len(failures)}. {FAILURES} has them in full.")
        lines += [f"  {each.stage}: {each}" for each in failures[:_LISTED_FAILURES]]
    lines.append("Stages")
    for outcome in results:
        if outcome.case is None:
            counts = Counter(each.status for each in cases if each.stage == outcome.stage)
            notes = [_figure_text(name, value) for name, value in outcome.figures.items()]
            notes += [f"{count} {status}" for status, count in counts.items() if status != "noted"]
            lines.append(f"  {outcome.stage:36} {outcome.status.upper():12} {', '.join(notes)}")
    return "\n".join(lines) + "\n"
