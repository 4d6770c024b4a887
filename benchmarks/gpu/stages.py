"""Runs programs as the stages of a run with a deadline. Whatever one does, the others still get their time."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from benchmarks.gpu.results import FOLDER_VARIABLE, LOG, STAGE_VARIABLE, Result, RunFiles, Status

_LOG_CHARACTERS = 1 << 19  # of one stage, so that the log stays small enough to carry away
_LAST_LINES = 80  # of a stage that fails, which are kept with the failures
_GRACE_SECONDS = 1.0  # between SIGTERM, at which a stage may print where it stood, and SIGKILL
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Stage:
    """A program, which passes by exiting with 0. Its `seconds` are its share of the run, beside those of the others."""

    name: str
    seconds: float
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class InTurn:
    """Parts that run one after another. Time that one does not use passes on to the next."""

    parts: Sequence["Part"]

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)


@dataclass(frozen=True)
class Together:
    """Parts that run side by side, and so must time nothing."""

    parts: Sequence["Part"]

    @property
    def seconds(self) -> float:
        return max(part.seconds for part in self.parts)


Part = Stage | InTurn | Together


def stages_of(part: Part) -> list[Stage]:
    return [part] if isinstance(part, Stage) else [stage for each in part.parts for stage in stages_of(each)]


def is_named(stage: Stage, name: str) -> bool:
    """Whether this is the stage's name, or the part of it before a slash."""
    return name in (stage.name, stage.name.partition("/")[0])


def only(part: Part, names: Sequence[str]) -> Part | None:
    """The part without the stages that are not named, or None if none is left."""
    if isinstance(part, Stage):
        return part if any(is_named(part, name) for name in names) else None
    kept = [chosen for each in part.parts if (chosen := only(each, names))]
    return replace(part, parts=kept) if kept else None


class StageRunner:
    """Runs stages, and keeps their output and their outcomes."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._stopping = threading.Event()
        self._lock = threading.Lock()  # of the summary

    def stop(self) -> None:
        """Ends the running stages, and starts no more."""
        self._stopping.set()

    def run(self, part: Part, deadline: float) -> bool:
        """Runs a part until `deadline` at the latest, by `time.monotonic`, and tells whether all its stages passed."""
        if isinstance(part, Stage):
            return self._run_stage(part, deadline)
        if isinstance(part, Together):
            with ThreadPoolExecutor(len(part.parts)) as pool:
                outcomes = list(pool.map(lambda each: self.run(each, deadline), part.parts))
            return all(outcomes)
        own_deadline = time.monotonic()
        stretch = (deadline - own_deadline) / part.seconds
        outcomes = []
        for each in part.parts:
            own_deadline += each.seconds * stretch
            outcomes.append(self.run(each, own_deadline))
        return all(outcomes)

    def _run_stage(self, stage: Stage, deadline: float) -> bool:
        started = time.monotonic()
        output = deque[str](maxlen=_LAST_LINES)
        status: Status
        try:
            status, reason = self._execute(stage, deadline, output)
        except OSError as error:
            status, reason = "failed", f"it cannot be started ({error})"
        figures: dict[str, object] = {"seconds": round(time.monotonic() - started), "limit": round(deadline - started)}
        if reason:
            figures["reason"] = reason
        if status != "passed":
            self._files.add_detail(f"{stage.name}: {reason or status}. Its last output:", "".join(output))
        result = Result(stage.name, None, status, figures)
        with self._lock:
            self._files.add(result)
            self._files.write_summary()
            print(result, flush=True)
        return status == "passed"

    def _execute(self, stage: Stage, deadline: float, output: deque[str]) -> tuple[Status, str | None]:
        """Runs the stage's program, and leaves none of its processes behind. Returns its status, and any reason."""
        if self._stopping.is_set():
            return "skipped", "the run was stopped"
        if time.monotonic() >= deadline:
            return "out of time", "it was never started"
        variables = {FOLDER_VARIABLE: str(self._files.folder), STAGE_VARIABLE: stage.name}
        process = subprocess.Popen(
            stage.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | stage.environment | variables,
            errors="replace",
            process_group=0,
        )
        reader = threading.Thread(target=self._log, args=(stage.name, process.stdout, output), daemon=True)
        reader.start()
        while process.poll() is None and time.monotonic() < deadline and not self._stopping.is_set():
            time.sleep(_POLL_SECONDS)
        code = process.poll()
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
            reader.join(_GRACE_SECONDS)  # the output ends with the last of the processes
        process.poll()
        if code is None:
            return ("failed", "the run was stopped") if self._stopping.is_set() else ("out of time", None)
        return ("passed", None) if code == 0 else ("failed", describe_exit(code))

    def _log(self, name: str, lines: Iterable[str], output: deque[str]) -> None:
        room = _LOG_CHARACTERS
        for line in lines:
            output.append(line)
            if room > 0:
                entry = f"{time.strftime('%X')} {name}: {line.rstrip()[:room]}\n"
                room -= len(entry)
                self._files.append(LOG, entry if room > 0 else f"{entry}{name}: The rest of its output is left out.\n")


def describe_exit(code: int) -> str:
    """Says how a process ended, from its return code."""
    return f"it exited with {code}" if code >= 0 else f"it was ended by signal {-code} ({signal.strsignal(-code)})"
