"""A process that tries grammars out, and checks replies against them: `python -m engine.structured.trial FD SECONDS`.

Compiling cannot be interrupted, and a long chain of references overflows llguidance's stack. A schema's patterns can
take as long. So each task runs in a child, which finds the tokenizer built and can be killed. The connection brings a
vocabulary, and then pairs of a number and its task, or None to withdraw that.
The answers are a number, its child's exit status and any fault.
"""

import contextlib
import multiprocessing
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from engine.messages import SchemaCheck
from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers
from engine.structured.misfit import find_misfit

_QUICK_SECONDS = 0.25  # a task that needs more is tried again beside the quick ones, and not ahead of them
_FORK = multiprocessing.get_context("fork")
_Task = str | SchemaCheck  # a grammar to compile, or a value to check


class _Outcome(NamedTuple):
    """How a child ended."""

    number: int
    task: _Task
    status: int | None  # the child's exit status
    fault: str | None  # "" if there is none, and None if the child came to no answer


def _try(matchers: Matchers, task: _Task, seconds: float, answer: Connection) -> None:
    """Does a task in a child process, and sends its fault, or "" if it has none."""

    def run() -> None:
        if isinstance(task, SchemaCheck):
            answer.send(find_misfit(task))
            return
        try:
            matchers.start(task)
        except GrammarError as error:
            answer.send(str(error))
        else:
            answer.send("")

    signal.setitimer(signal.ITIMER_PROF, seconds)  # of processor time; then SIGPROF ends the child
    threading.stack_size(STACK_BYTES // 4)  # what passes here has room to spare in the worker
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


class _Lane:
    """Runs its tasks one at a time, in order, each in a child that gets so many seconds of processor time."""

    def __init__(self, matchers: Matchers, seconds: float) -> None:
        self.tasks: dict[int, _Task] = {}  # the first is the child's
        self.child: BaseProcess | None = None
        self._matchers = matchers
        self._seconds = seconds

    def start(self) -> None:
        """Starts a child for the first task, unless one is running."""
        if self.tasks and not self.child:
            self._answer, theirs = _FORK.Pipe(duplex=False)
            task = next(iter(self.tasks.values()))
            self.child = _FORK.Process(target=_try, args=(self._matchers, task, self._seconds, theirs), daemon=True)
            self.child.start()

    def withdraw(self, number: int) -> None:
        if self.child and number == next(iter(self.tasks)):
            self.child.kill()
            self.finish()
        self.tasks.pop(number, None)

    def finish(self) -> _Outcome:
        """Waits for the child's end, and takes its task off the lane."""
        assert self.child
        self.child.join()
        status = self.child.exitcode
        self.child = None
        fault = None
        with self._answer, contextlib.suppress(EOFError):
            fault = self._answer.recv() if self._answer.poll() else None
        number = next(iter(self.tasks))
        return _Outcome(number, self.tasks.pop(number), status, fault)


def _serve(front: Connection, seconds: float) -> None:
    matchers = Matchers(front.recv())
    quick = _Lane(matchers, min(_QUICK_SECONDS, seconds))
    slow = _Lane(matchers, seconds)
    lanes = (quick, slow)
    while True:
        ready = wait([front, *(lane.child.sentinel for lane in lanes if lane.child)])
        for lane in lanes:
            if lane.child and lane.child.sentinel in ready:
                outcome = lane.finish()
                if lane is quick and outcome.status == -signal.SIGPROF:
                    slow.tasks[outcome.number] = outcome.task
                else:
                    front.send((outcome.number, outcome.status, outcome.fault))
        if front in ready:
            number, task = front.recv()
            if task is None:
                quick.withdraw(number)
                slow.withdraw(number)
            else:
                quick.tasks[number] = task
        for lane in lanes:
            lane.start()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
