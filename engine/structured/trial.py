"""A process that tries grammars out: `python -m engine.structured.trial FD SECONDS`.

Compiling cannot be interrupted, and a long chain of references overflows llguidance's stack. So each grammar is tried
in a child, which finds the tokenizer built and can be killed. The connection brings a vocabulary, and then pairs of a
number and its grammar, or None to withdraw that. The answers are a number, its child's exit status and any fault.
"""

import contextlib
import multiprocessing
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers

_GLANCE_SECONDS = 0.25  # a grammar that needs more is tried again beside the quick ones, and not ahead of them
_FORK = multiprocessing.get_context("fork")


def _try(matchers: Matchers, grammar: str, seconds: float, answer: Connection) -> None:
    def compile_it() -> None:
        try:
            matchers.start(grammar)
        except GrammarError as error:
            answer.send(str(error))
        else:
            answer.send("")

    signal.setitimer(signal.ITIMER_PROF, seconds)  # of processor time; then SIGPROF ends the child
    threading.stack_size(STACK_BYTES // 4)  # what passes here has room to spare in the worker
    thread = threading.Thread(target=compile_it)
    thread.start()
    thread.join()


class _Lane:
    """Tries its grammars one at a time, in order."""

    def __init__(self, matchers: Matchers, seconds: float) -> None:
        self.grammars: dict[int, str] = {}  # the first is the child's
        self.child: BaseProcess | None = None
        self._matchers, self._seconds = matchers, seconds

    def start(self) -> None:
        if self.grammars and not self.child:
            self._answer, theirs = _FORK.Pipe(duplex=False)
            arguments = self._matchers, next(iter(self.grammars.values())), self._seconds, theirs
            self.child = _FORK.Process(target=_try, args=arguments, daemon=True)
            self.child.start()

    def withdraw(self, number: int) -> None:
        if self.child and number == next(iter(self.grammars)):
            self.child.kill()
            self.finish()
        self.grammars.pop(number, None)

    def finish(self) -> tuple[int, str, int | None, str | None]:
        """The number, the grammar, the exit status, and the fault if the child came to an answer."""
        assert self.child
        self.child.join()
        number, status, self.child, fault = next(iter(self.grammars)), self.child.exitcode, None, None
        with self._answer, contextlib.suppress(EOFError):
            fault = self._answer.recv() if self._answer.poll() else None
        return number, self.grammars.pop(number), status, fault


def _serve(front: Connection, seconds: float) -> None:
    matchers = Matchers(front.recv())
    lanes = quick, slow = _Lane(matchers, min(_GLANCE_SECONDS, seconds)), _Lane(matchers, seconds)
    while True:
        ready = wait([front, *(lane.child.sentinel for lane in lanes if lane.child)])
        for lane in lanes:
            if lane.child and lane.child.sentinel in ready:
                number, tried, status, fault = lane.finish()
                if lane is quick and status == -signal.SIGPROF:
                    slow.grammars[number] = tried
                else:
                    front.send((number, status, fault))
        if front in ready:
            number, grammar = front.recv()
            if grammar is None:
                quick.withdraw(number)
                slow.withdraw(number)
            else:
                quick.grammars[number] = grammar
        for lane in lanes:
            lane.start()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
