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

_Outcome = tuple[int | None, str | None]  # an exit status, and the fault if the trial came to an answer


def check_length(grammar: str, param: str | None) -> None:
    if len(grammar) > _MAX_CHARACTERS:
        message = f"The grammar or schema has {len(grammar)} characters, and may have at most {_MAX_CHARACTERS}."
        raise ApiError(400, message, param, TOO_LARGE)


class _TrialProcess:
    """Talks to `engine.structured.trial` from two threads, since that reads nothing while it builds its tokenizer."""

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
        """Cancelling the result withdraws the job, even in the middle of its trial."""
        number = next(self._numbers)

        def done(outcome: Future[_Outcome]) -> None:
            del self._pending[number]
            if outcome.cancelled():
                self._unsent.put((number, None))

        outcome = self._pending[number] = Future()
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
                    self._settle(*self._connection.recv())
        finally:
            self.process.kill()
            status, self.ended = self.process.wait(), True
            self._unsent.put(None)
            for number in list(self._pending):
                self._settle(number, status, None)

    def _settle(self, number: int, status: int | None, fault: str | None) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):  # it was withdrawn
            self._pending[number].set_result((status, fault))


@dataclass
class _Trial:
    outcome: asyncio.Future[_Outcome]
    waiters: int = 0


class GrammarChecker:
    """Its trial process starts with the first grammar, and again after it has ended."""

    def __init__(self, vocabulary: Vocabulary, seconds: float = 5) -> None:
        self._vocabulary, self._seconds = vocabulary, seconds
        self._process: _TrialProcess | None = None
        self._trials: dict[bytes, _Trial] = {}  # by the grammar's hash
        self._faults: dict[bytes, str] = {}  # likewise, oldest first; empty for a sound grammar

    async def check(self, grammar: str, param: str | None = None) -> None:
        """`param` is the field to blame. A trial stops once all who wait for it have been cancelled."""
        check_length(grammar, param)
        key = hashlib.sha256(grammar.encode()).digest()
        if (fault := self._faults.get(key)) is None:
            fault = self._faults[key] = self._word(*await self._try(key, grammar))
            if len(self._faults) > _REMEMBERED_VERDICTS:
                del self._faults[next(iter(self._faults))]
        if fault:
            raise ApiError(400, fault, param, TOO_LARGE if fault.startswith("The grammar or schema is too") else None)

    async def misfit(self, schema: dict[str, Any], text: str) -> str:
        """Why the text does not fit, as the end of a sentence. Empty if it does."""
        status, fault = await asyncio.wrap_future(self._running().submit(SchemaCheck(schema, text)))
        if fault is None and status == -signal.SIGPROF:
            return f"checking it takes more than {self._seconds} seconds"
        return self._word(status, fault)

    def close(self) -> None:
        if self._process:
            self._process.process.kill()

    def _running(self) -> _TrialProcess:
        if self._process is None or self._process.ended:
            self._process = _TrialProcess(self._vocabulary, self._seconds)
            weakref.finalize(self, self._process.process.kill)
        return self._process

    async def _try(self, key: bytes, grammar: str) -> _Outcome:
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

    def _word(self, status: int | None, fault: str | None) -> str:
        if fault is not None:
            return fault
        if status == -signal.SIGPROF:
            return f"The grammar or schema is too large: compiling it takes more than {self._seconds} seconds."
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            return "The grammar or schema is too deep: its chain of references or rules overflows the compiler's stack."
        raise ApiError(500, f"The process that checks grammars ended with status {status}.")
