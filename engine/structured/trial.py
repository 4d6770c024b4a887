"""A process that tries grammars out, and checks replies against them: `python -m engine.structured.trial FD SECONDS`.

Compiling cannot be interrupted, and a long chain of references overflows llguidance's stack. A schema's patterns can
take as long. So each job runs in a child, which finds the tokenizer built and can be killed. The connection brings a
vocabulary, and then pairs of a number and its job, or None to withdraw that.
The answers are a number, its child's exit status and any fault.
"""

import contextlib
import multiprocessing
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from engine.messages import SchemaCheck
from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers
from engine.structured.misfit import find_misfit

_GLANCE_SECONDS = 0.25  # a job that needs more is tried again beside the quick ones, and not ahead of them
_FORK = multiprocessing.get_context("fork")
_Job = str | SchemaCheck  # a grammar to compile, or a value to check


def _try(matchers: Matchers, job: _Job, seconds: float, answer: Connection) -> None:
    def run() -> None:
        if isinstance(job, SchemaCheck):
            answer.send(find_misfit(job))
            return
        try:
            matchers.start(job)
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
    """Runs its jobs one at a time, in order."""

    def __init__(self, matchers: Matchers, seconds: float) -> None:
        self.jobs: dict[int, _Job] = {}  # the first is the child's
        self.child: BaseProcess | None = None
        self._matchers, self._seconds = matchers, seconds

    def start(self) -> None:
        if self.jobs and not self.child:
            self._answer, theirs = _FORK.Pipe(duplex=False)
            arguments = self._matchers, next(iter(self.jobs.values())), self._seconds, theirs
            self.child = _FORK.Process(target=_try, args=arguments, daemon=True)
            self.child.start()

    def withdraw(self, number: int) -> None:
        if self.child and number == next(iter(self.jobs)):
            self.child.kill()
            self.finish()
        self.jobs.pop(number, None)

    def finish(self) -> tuple[int, _Job, int | None, str | None]:
        """The number, the job, the exit status, and the fault if the child came to an answer."""
        assert self.child
        self.child.join()
        number, status, self.child, fault = next(iter(self.jobs)), self.child.exitcode, None, None
        with self._answer, contextlib.suppress(EOFError):
            fault = self._answer.recv() if self._answer.poll() else None
        return number, self.jobs.pop(number), status, fault


def _serve(front: Connection, seconds: float) -> None:
    matchers = Matchers(front.recv())
    lanes = quick, slow = _Lane(matchers, min(_GLANCE_SECONDS, seconds)), _Lane(matchers, seconds)
    while True:
        ready = wait([front, *(lane.child.sentinel for lane in lanes if lane.child)])
        for lane in lanes:
            if lane.child and lane.child.sentinel in ready:
                number, tried, status, fault = lane.finish()
                if lane is quick and status == -signal.SIGPROF:
                    slow.jobs[number] = tried
                else:
                    front.send((number, status, fault))
        if front in ready:
            number, job = front.recv()
            if job is None:
                quick.withdraw(number)
                slow.withdraw(number)
            else:
                quick.jobs[number] = job
        for lane in lanes:
            lane.start()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
