"""Keeps a request out of the scheduler while another thread compiles its grammar."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from engine.messages import Failure, Submit
from engine.structured.constraint import Constraint
from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers

_THREADS = 2  # so that one slow grammar does not hold up the others


@dataclass(slots=True)
class _Pending:
    submit: Submit
    constraints: Future[list[Constraint]]
    abandoned: threading.Event
    aborted: set[int] = field(default_factory=set)  # choices


class Compiled(NamedTuple):
    submit: Submit
    constraints: list[Constraint]
    aborted: set[int]


class GrammarCompiler:
    def __init__(self, matchers: Matchers, size: int, wake: Callable[[], object]) -> None:
        """Ids from `size` up are never sampled. Another thread calls `wake` when `take` has something to do."""
        self._matchers = matchers
        self._size = size
        self._wake = wake
        threading.stack_size(STACK_BYTES)  # some systems' default is far less
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._pending: dict[int, _Pending] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def submit(self, submit: Submit, grammar: str) -> None:
        def constrain() -> list[Constraint]:
            matchers, constraints = self._matchers, []
            for output in takewhile(lambda _: not abandoned.is_set(), submit.outputs.values()):
                constraints.append(Constraint(matchers.start(grammar), matchers.tokenizer, submit.sampling, self._size))
                for token in output:
                    constraints[-1].advance(token)
            return constraints

        abandoned = threading.Event()
        future = self._threads.submit(constrain)
        self._pending[submit.request] = _Pending(submit, future, abandoned)
        future.add_done_callback(lambda _: self._wake())

    def abort(self, request: int, choice: int | None) -> None:
        if request not in self._pending:
            return
        if choice is None:
            self._pending.pop(request).abandoned.set()
        else:
            self._pending[request].aborted.add(choice)

    def take(self) -> tuple[list[Compiled], list[Failure]]:
        """The requests whose grammars have come to an end."""
        compiled, failures = [], []
        for request in [request for request, pending in self._pending.items() if pending.constraints.done()]:
            pending = self._pending.pop(request)
            if error := pending.constraints.exception():
                known = isinstance(error, GrammarError)
                message = str(error) if known else f"Compiling the grammar failed: {error!r}"
                failures.append(Failure(request, message, callers_fault=known))
                continue
            compiled.append(Compiled(pending.submit, pending.constraints.result(), pending.aborted))
        return compiled, failures
