"""Refuses a broken or huge grammar before the worker sees it, and before the first byte of a reply."""

import contextlib
import hashlib
import signal
import subprocess
import sys
import threading
import weakref

import msgspec

from engine.messages import Vocabulary
from server.errors import ApiError
from server.tokenizer import Tokenizer

_MAX_CHARACTERS = 1 << 20
_REMEMBERED_VERDICTS = 1024


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(tokenizer.backend.to_str(), tokenizer.eos_id)


def check_length(grammar: str, param: str | None) -> None:
    if len(grammar) > _MAX_CHARACTERS:
        message = f"The grammar or schema has {len(grammar)} characters, and may have at most {_MAX_CHARACTERS}."
        raise ApiError(400, message, param)


class GrammarChecker:
    """Safe to use from several threads. Its trial process starts with the first grammar, and again after it ends."""

    def __init__(self, tokenizer: Tokenizer, seconds: float = 5) -> None:
        self._seconds = seconds
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._faults: dict[bytes, str] = {}  # by the grammar's hash, oldest first; empty for a sound one

    def check(self, grammar: str, param: str | None = None) -> None:
        """Blocks while it compiles, so call it from a thread. `param` is the field to blame."""
        check_length(grammar, param)
        key = hashlib.sha256(grammar.encode()).digest()
        if (fault := self._faults.get(key)) is None:  # a known grammar never waits behind a slow one
            with self._lock:
                if key not in self._faults:
                    self._faults[key] = self._try(grammar)
                fault = self._faults[key]
                if len(self._faults) > _REMEMBERED_VERDICTS:
                    del self._faults[next(iter(self._faults))]
        if fault:
            raise ApiError(400, fault, param)

    def _try(self, grammar: str) -> str:
        lines: list[object] = [grammar]
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", "engine.structured.trial", str(self._seconds)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            self._end = weakref.finalize(self, _end, self._process)
            lines.insert(0, vocabulary_of(self._tokenizer))
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.Encoder().encode_lines(lines))
            process.stdin.flush()
        if answer := process.stdout.readline():
            return msgspec.json.decode(answer) or ""
        status = process.wait()
        self._end()
        if status == -signal.SIGPROF:
            return f"The grammar or schema is too large: compiling it takes more than {self._seconds} seconds."
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            return "The grammar or schema is too deep: its chain of references or rules overflows the compiler's stack."
        raise ApiError(500, f"The process that checks grammars ended with status {status}.")


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
