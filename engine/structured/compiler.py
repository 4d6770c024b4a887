"""Keeps a request out of the scheduler while another thread compiles its grammar and its other constraints."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile

from engine.messages import Failure, Submit
from engine.structured.bans import Bans
from engine.structured.constraint import Constraint
from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers

_THREADS = 2  # so that one slow grammar does not hold up the others


@dataclass(slots=True)
class Compilation:
    submit: Submit
    constraints: dict[int, Constraint] = field(default_factory=dict)  # by choice
    aborted: set[int | None] = field(default_factory=set)  # choices, or None for all


class GrammarCompiler:
    def __init__(self, matchers: Matchers, size: int, wake: Callable[[], object]) -> None:
        """Ids from `size` up are never sampled. Another thread calls `wake` when `take` has something to do."""
        self._matchers = matchers
        self._size = size
        self._wake = wake
        threading.stack_size(STACK_BYTES)  # some systems' default is far less
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._pending: dict[int, tuple[Compilation, Future[None]]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def submit(self, submit: Submit) -> None:
        future = self._threads.submit(self._constrain, compilation := Compilation(submit))
        self._pending[submit.request] = compilation, future
        future.add_done_callback(lambda _: self._wake())

    def abort(self, request: int, choice: int | None) -> None:
        if request in self._pending:
            self._pending[request][0].aborted.add(choice)
            if choice is None:
                del self._pending[request]

    def take(self) -> tuple[list[Compilation], list[Failure]]:
        """The requests whose grammars have come to an end."""
        compiled, failures = [], []
        for request in [request for request, (_, future) in self._pending.items() if future.done()]:
            compilation, future = self._pending.pop(request)
            if error := future.exception():
                known = isinstance(error, GrammarError)
                message = str(error) if known else f"Compiling the grammar failed: {error!r}"
                failures.append(Failure(request, message, callers_fault=known))
            else:
                compiled.append(compilation)
        return compiled, failures

    def _constrain(self, compilation: Compilation) -> None:
        submit = compilation.submit
        bans = Bans(submit.sampling, self._size)
        for choice, output in takewhile(lambda _: None not in compilation.aborted, submit.outputs.items()):
            constraint = Constraint(self._matchers, bans, submit.sampling, self._size)
            for token in output:
                constraint.advance(token)
            compilation.constraints[choice] = constraint
