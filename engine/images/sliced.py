"""Runs one long call a slice at a time: in a thread, which never uses the kernels while the step loop does."""

import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Result = TypeVar("Result")


class _AbandonedError(Exception):
    pass


class SlicedCall(Generic[Result]):
    def __init__(self, prepare: Callable[[], Any], work: Callable[[Any, "SlicedCall[Result]"], Result]) -> None:
        """`prepare` needs no kernels, and starts at once. `work` gets its result, and calls `give_way` often."""
        self.contested = False
        self._outcome: list[Result | Exception] = []
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._prepared = threading.Event()
        self._deadline, self._abandoned = 0.0, False
        threading.Thread(target=self._run, args=(prepare, work), name="tower", daemon=True).start()

    def advance(self, seconds: float, contested: bool) -> Result | None:
        """Its result, once it has one. It raises what the call raised."""
        if not self._prepared.wait(0 if contested else seconds):
            return None
        self._deadline, self.contested = time.perf_counter() + seconds, contested
        self._go.release()
        self._paused.acquire()
        if self._outcome and isinstance(self._outcome[0], Exception):
            raise self._outcome[0]
        return self._outcome[0] if self._outcome else None  # type: ignore[return-value]

    def abandon(self) -> None:
        self._abandoned = True
        self._go.release()

    def give_way(self) -> None:
        if time.perf_counter() >= self._deadline:
            self._paused.release()
            self._wait()

    def _wait(self) -> None:
        self._go.acquire()
        if self._abandoned:
            raise _AbandonedError

    def _run(self, prepare: Callable[[], Any], work: Callable[[Any, "SlicedCall[Result]"], Result]) -> None:
        try:
            try:
                prepared = prepare()
            finally:
                self._prepared.set()
                self._wait()
            with torch.inference_mode():
                self._outcome.append(work(prepared, self))
        except Exception as error:
            self._outcome.append(error)
        self._paused.release()
