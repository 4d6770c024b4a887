"""Refuses a broken or huge grammar before the worker sees it, and before the first byte of a reply.

The same process checks a finished reply against the keywords of its schema that no grammar enforces.
"""

import asyncio
import contextlib
import hashlib
import itertools
import multiprocessing
import queue
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any

from engine.messages import SchemaCheck, Vocabulary
from server.errors import ApiError

TOO_LARGE = "grammar_too_large"
_MAX_CHARACTERS = 1 << 20
_REMEMBERED_VERDICTS = 1024


@dataclass(frozen=True)
class _Outcome:
    """How a trial ended."""

    status: int | None  # of the process that ran it
    fault: str | None  # empty if all is well, and None if the trial came to no answer


def check_length(grammar: str, param: str | None) -> None:
    """Refuses a grammar or schema that is too long to be looked at. `param` is the field to blame."""
    if len(grammar) > _MAX_CHARACTERS:
        message = f"The grammar or schema has {len(grammar)} characters, and may have at most {_MAX_CHARACTERS}."
        raise ApiError(400, message, param, TOO_LARGE)


class _TrialProcess:
    """A process that compiles grammars and checks replies, so that one that hangs or crashes harms nothing else.

    Two threads talk to `engine.structured.trial`, since that reads nothing while it builds its tokenizer.
    """

    def __init__(self, vocabulary: Vocabulary, seconds: float) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", "engine.structured.trial", str(theirs.fileno()), str(seconds)]
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
        self.ended = False
        self._numbers = itertools.count()
        self._pending: dict[int, Future[_Outcome]] = {}
        self._unsent = queue.SimpleQueue[object]()
        self._unsent.put(vocabulary)
        for work in (self._write, self._read):
            threading.Thread(target=work, name="grammar trials", daemon=True).start()

    def submit(self, job: str | SchemaCheck) -> Future[_Outcome]:
        """Starts a trial. Cancelling the result withdraws the job, even in the middle of its trial."""
        number = next(self._numbers)

        def done(outcome: Future[_Outcome]) -> None:
            del self._pending[number]
            if outcome.cancelled():
                self._unsent.put((number, None))

        outcome = Future[_Outcome]()
        self._pending[number] = outcome
        outcome.add_done_callback(done)
        self._unsent.put((number, job))
        if self.ended:  # just now, so that the reader may have missed this one
            self._settle(number, self.process.returncode, None)
        return outcome

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._unsent.get():
                self._connection.send(message)

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    number, status, fault = self._connection.recv()
                    self._settle(number, status, fault)
        finally:
            self.process.kill()
            status = self.process.wait()
            self.ended = True
            self._unsent.put(None)
            for number in list(self._pending):
                self._settle(number, status, None)

    def _settle(self, number: int, status: int | None, fault: str | None) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):  # it was withdrawn
            self._pending[number].set_result(_Outcome(status, fault))


@dataclass
class _Trial:
    """A running trial, which requests with the same grammar share."""

    outcome: asyncio.Future[_Outcome]
    waiters: int = 0


class GrammarChecker:
    """Checks grammars, and finished replies against schemas, in another process.

    That process starts with the first grammar, and again after it has ended.
    """

    def __init__(self, vocabulary: Vocabulary, seconds: float = 5) -> None:
        self._vocabulary = vocabulary
        self._seconds = seconds
        self._process: _TrialProcess | None = None
        self._trials: dict[bytes, _Trial] = {}  # by the grammar's hash
        self._faults: dict[bytes, str] = {}  # likewise, oldest first; empty for a sound grammar

    async def check(self, grammar: str, param: str | None = None) -> None:
        """Raises ApiError, blaming the field `param`, unless the grammar compiles.

        A trial stops once all who wait for it have been cancelled.
        """
        check_length(grammar, param)
        key = hashlib.sha256(grammar.encode()).digest()
        if (fault := self._faults.get(key)) is None:
            fault = self._describe(await self._try(key, grammar))
            self._faults[key] = fault
            if len(self._faults) > _REMEMBERED_VERDICTS:
                del self._faults[next(iter(self._faults))]
        if fault:
            code = TOO_LARGE if fault.startswith("The grammar or schema is too") else None
            raise ApiError(400, fault, param, code)

    async def misfit(self, schema: dict[str, Any], text: str) -> str:
        """Why the text does not fit, as the end of a sentence. Empty if it does."""
        outcome = await asyncio.wrap_future(self._running().submit(SchemaCheck(schema, text)))
        if outcome.fault is None and outcome.status == -signal.SIGPROF:
            return f"checking it takes more than {self._seconds} seconds"
        return self._describe(outcome)

    def close(self) -> None:
        if self._process:
            self._process.process.kill()

    def _running(self) -> _TrialProcess:
        """The trial process, which is started if there is none."""
        if self._process is None or self._process.ended:
            self._process = _TrialProcess(self._vocabulary, self._seconds)
            weakref.finalize(self, self._process.process.kill)
        return self._process

    async def _try(self, key: bytes, grammar: str) -> _Outcome:
        """Waits for the grammar's trial, and starts it unless another request has."""
        if key not in self._trials:
            self._trials[key] = _Trial(asyncio.wrap_future(self._running().submit(grammar)))
        trial = self._trials[key]
        trial.waiters += 1
        try:
            return await asyncio.shield(trial.outcome)
        finally:
            trial.waiters -= 1
            if not trial.waiters:
                self._trials.pop(key).outcome.cancel()

    def _describe(self, outcome: _Outcome) -> str:
        """The fault in words, which are none if all is well. Raises where the server is to blame."""
        if outcome.fault is not None:
            return outcome.fault
        status = outcome.status
        if status == -signal.SIGPROF:
            return f"The grammar or schema is too large: compiling it takes more than {self._seconds} seconds."
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            return "The grammar or schema is too deep: its chain of references or rules overflows the compiler's stack."
        raise ApiError(500, f"The process that checks grammars ended with status {status}.")
