"""Runs a stage's cases in child processes, so that one which fails, crashes or hangs loses only itself.

A kernel's fault makes the GPU unusable for its process, so a child is replaced after any failure. Children are forked,
which spares them the imports. Their parent must therefore not have used the GPU or torch's threads.
"""

import faulthandler
import math
import multiprocessing
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

from benchmarks.gpu.results import record, record_failure
from benchmarks.gpu.stages import describe_exit

Prepared = TypeVar("Prepared")
Figures = dict[str, object]
Cases = Mapping[str, Callable[[Prepared], Figures]]  # by name

_PREPARING = "start"  # the name under which a failure of `prepare` is recorded
_FAILED = 97  # the exit status of a child that has recorded its failure
_GRACE_SECONDS = 1.0


def run_cases(
    prepare: Callable[[], Prepared], cases: Cases[Prepared], case_seconds: float = math.inf, processes: int = 1
) -> bool:
    """Records each case's figures or its failure, and tells whether all passed.

    Each child calls `prepare` once, with no limit on its time, and gives the result to its cases. A child that fails
    in that is not replaced.
    """
    waiting = deque(cases)
    children = [_Child(prepare, cases) for _ in range(min(processes, len(cases)))]
    passed = True
    while children:
        soonest = min(child.deadline for child in children)
        timeout = None if soonest == math.inf else max(0, soonest - time.monotonic())
        ready = wait([child.connection for child in children], timeout)
        for child in [each for each in children if each.connection in ready or time.monotonic() >= each.deadline]:
            has_finished = child.connection in ready and child.has_finished()
            if has_finished and waiting:
                child.begin(waiting.popleft(), case_seconds)
                continue
            children.remove(child)
            if has_finished:
                child.dismiss()
                continue
            passed = False
            child.end_as_failed(hangs=child.connection not in ready, case_seconds=case_seconds)
            if waiting and child.case != _PREPARING:
                children.append(_Child(prepare, cases))
    for name in waiting:
        record(name, "skipped")
    return passed


class _Child(Generic[Prepared]):
    """A process that runs the cases whose names it is sent, and answers once it is ready for the next."""

    def __init__(self, prepare: Callable[[], Prepared], cases: Cases[Prepared]) -> None:
        self.case = _PREPARING
        self.deadline = math.inf
        context = multiprocessing.get_context("fork")
        self.connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(prepare, cases, other_end))
        self._process.start()
        other_end.close()

    def begin(self, case: str, seconds: float) -> None:
        self.case = case
        self.deadline = time.monotonic() + seconds
        self.connection.send(case)

    def has_finished(self) -> bool:
        """Takes the answer that is waiting. False if the process has ended instead."""
        try:
            return bool(self.connection.recv())
        except (EOFError, ConnectionError):
            return False

    def dismiss(self) -> None:
        self.connection.send(None)
        self._process.join()

    def end_as_failed(self, hangs: bool, case_seconds: float) -> None:
        """Waits until the process has let go of the GPU, and records its failure unless it has done so itself."""
        if hangs:
            self._process.terminate()
            self._process.join(_GRACE_SECONDS)
            self._process.kill()
        self._process.join()
        code = self._process.exitcode or 0
        if code != _FAILED:
            record_failure(self.case, f"it did not end within {case_seconds:g} s" if hangs else describe_exit(code))


def _serve(prepare: Callable[[], Prepared], cases: Cases[Prepared], connection: Connection) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # to show where it stood when its time ran out
    name = _PREPARING
    try:
        prepared = prepare()
        connection.send(True)
        for name in iter(connection.recv, None):
            record(name, **cases[name](prepared))
            connection.send(True)
    except (Exception, SystemExit) as error:
        record_failure(name, f"{type(error).__name__}: {error}", traceback.format_exc())
        raise SystemExit(_FAILED) from None
