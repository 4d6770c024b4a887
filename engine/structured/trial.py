"""A process that tries grammars out: `python -m engine.structured.trial SECONDS`.

Compiling cannot be interrupted, and a long chain of references overflows llguidance's stack. Here, either ends only
this process. It reads lines of JSON, a vocabulary and then grammars, and answers each grammar with its fault or null.
"""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from engine.messages import Vocabulary
from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers


def _fault(matchers: Matchers, grammar: str) -> str | None:
    try:
        matchers.tokenizer  # noqa: B018 (building it is not the grammar's doing, so it comes before the timer)
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # of processor time; then SIGPROF ends the process
        matchers.start(grammar)
    except GrammarError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def main() -> None:
    matchers = Matchers(msgspec.json.decode(sys.stdin.buffer.readline(), type=Vocabulary))
    threading.stack_size(STACK_BYTES // 4)  # what passes here has room to spare in the worker
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            fault = thread.submit(_fault, matchers, msgspec.json.decode(line, type=str)).result()
            sys.stdout.buffer.write(msgspec.json.encode(fault) + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
