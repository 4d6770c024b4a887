"""Runs one long call a slice at a time: in a thread, which never uses the kernels while the step loop does."""

import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Value = TypeVar("Value")


class _AbandonedError(Exception):
    """Unwinds the thread of a call that nobody wants any more."""


class SlicedCall(Generic[Value]):
    """A call in a thread of its own, which works only while the step loop waits for it in `advance`."""

    def __init__(self, prepare: Callable[[], Any], work: Callable[[Any, "SlicedCall[Value]"], Value]) -> None:
        """`prepare` needs no kernels, and starts at once. `work` gets its result, and calls `give_way` often."""
        self.contested = False  # whether streams wait for this slice, so that `work` should take small pieces
        self._value: Value | None = None
        self._error: Exception | None = None
        self._go = threading.Semaphore(0)  # released when the thread may work
        self._paused = threading.Semaphore(0)  # released when it has stopped
        self._prepared = threading.Event()
        self._deadline = 0.0
        self._abandoned = False
        threading.Thread(target=self._run, args=(prepare, work), name="tower", daemon=True).start()

    def advance(self, seconds: float, contested: bool) -> Value | None:
        """Lets the call work for about so long, and returns its value once it has one. It raises what the call did."""
        if not self._prepared.wait(0 if contested else seconds):
            return None
        self._deadline = time.perf_counter() + seconds
        self.contested = contested
        self._go.release()
        self._paused.acquire()
        if self._error is not None:
            raise self._error
        return self._value

    def abandon(self) -> None:
        """Ends the thread, without any further work."""
        self._abandoned = True
        self._go.release()

    def give_way(self) -> None:
        """Pauses the work until the next `advance`, if this slice's time is up. Only the work itself calls it."""
        if time.perf_counter() >= self._deadline:
            self._paused.release()
            self._wait()

    def _wait(self) -> None:
        self._go.acquire()
        if self._abandoned:
            raise _AbandonedError

    def _run(self, prepare: Callable[[], Any], work: Callable[[Any, "SlicedCall[Value]"], Value]) -> None:
        try:
            try:
                prepared = prepare()
            finally:
                self._prepared.set()
                self._wait()
            with torch.inference_mode():
                self._value = work(prepared, self)
        except Exception as error:
            self._error = error
        self._paused.release()
