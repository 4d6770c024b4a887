"""Keeps a request out of the scheduler while another thread compiles its grammar and its other constraints."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.messages import Failure, Submit
from engine.structured.constraint import Bans, Constraint
from engine.structured.matchers import STACK_BYTES, GrammarError, Matchers

_THREADS = 2  # so that one slow grammar does not hold up the others


@dataclass(slots=True)
class Compilation:
    """A request, with the constraints that have been built for it."""

    submit: Submit
    constraints: dict[int, Constraint] = field(default_factory=dict)  # by choice
    aborted: set[int | None] = field(default_factory=set)  # choices, or None for all


class _Pending(NamedTuple):
    compilation: Compilation
    future: Future[None]


class GrammarCompiler:
    """Builds requests' constraints in other threads, and holds the requests until then."""

    def __init__(self, matchers: Matchers, vocabulary: int, wake: Callable[[], object]) -> None:
        """Ids from `vocabulary` up are never sampled. Another thread calls `wake` when `take` has something to do."""
        self._matchers = matchers
        self._vocabulary = vocabulary
        self._wake = wake
        threading.stack_size(STACK_BYTES)  # some systems' default is far less
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._pending: dict[int, _Pending] = {}  # by request

    def __len__(self) -> int:
        return len(self._pending)

    def submit(self, submit: Submit) -> None:
        compilation = Compilation(submit)
        future = self._threads.submit(self._constrain, compilation)
        self._pending[submit.request] = _Pending(compilation, future)
        future.add_done_callback(lambda _: self._wake())

    def abort(self, request: int, choice: int | None) -> None:
        if request in self._pending:
            self._pending[request].compilation.aborted.add(choice)
            if choice is None:
                del self._pending[request]

    def take(self) -> tuple[list[Compilation], list[Failure]]:
        """Hands over the requests whose compiling has ended: those that are ready, and those that failed."""
        compiled = []
        failures = []
        ended = [request for request, pending in self._pending.items() if pending.future.done()]
        for request in ended:
            pending = self._pending.pop(request)
            error = pending.future.exception()
            if error is None:
                compiled.append(pending.compilation)
            elif isinstance(error, GrammarError):
                failures.append(Failure(request, str(error), callers_fault=True))
            else:
                failures.append(Failure(request, f"Compiling the grammar failed: {error!r}"))
        return compiled, failures

    def _constrain(self, compilation: Compilation) -> None:
        """Builds a constraint for each choice, and brings it up to any output that the choice already has."""
        submit = compilation.submit
        bans = Bans(submit.sampling, self._vocabulary)
        for choice, output in submit.outputs.items():
            if None in compilation.aborted:
                return
            constraint = Constraint(self._matchers, bans, submit.sampling, self._vocabulary)
            for token in output:
                constraint.advance(token)
            compilation.constraints[choice] = constraint
