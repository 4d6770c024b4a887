"""Captures launches as CUDA graphs, which may be cut into pieces with the host's own work between them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from engine.kernels.cuda.card import Card

Action = Callable[[], object]


class Capture:
    """Turns a function that launches kernels into one that launches the same again, on the same memory.

    This base is for Triton's interpreter, which has no graphs, and so just calls the function again.
    """

    def __call__(self, launch: Action) -> Action:
        """Runs the launches once, and returns what runs them again."""
        launch()
        return launch

    def cut(self, action: Action, last: bool = False) -> None:
        """Has the host run `action` at this point of the launches, each time that they run.

        Something must have been launched since the cut before. With `last`, nothing is launched afterwards.
        """
        action()


class GraphCapture(Capture):
    """The `Capture` that makes CUDA graphs, one for each piece between two cuts.

    All graphs share one pool of memory. A tensor that lives across a cut keeps its place there, since the pieces of
    one capture are replayed in their order with no other graph between them. Whatever is read after the last piece,
    or by the host, must lie outside the pool.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graph: torch.cuda.CUDAGraph | None = None  # the piece that is being captured
        self._newest: torch.cuda.CUDAGraph | None = None  # torch ends a pool with its last graph, so one is kept
        self._actions: list[Action] | None = None  # the pieces and the cuts so far, during a capture

    def __call__(self, launch: Action) -> Action:
        with self._on_own_stream():
            launch()  # compiles the kernels and gives cuBLAS its workspace for this stream, as no capture may
            self._release_cached()
            actions = self._capture(launch)
        return partial(_run_each, actions)

    def cut(self, action: Action, last: bool = False) -> None:
        if self._actions is None:
            action()
            return
        self._actions += [self._end_piece(), action]
        if not last:
            self._begin_piece()

    def _capture(self, launch: Action) -> list[Action]:
        actions = self._actions = []
        collects = gc.isenabled()
        gc.disable()  # collecting an older graph would spoil this capture
        try:
            self._begin_piece()
            launch()
            if self._graph is not None:
                actions.append(self._end_piece())
        finally:
            self._actions = None
            if self._graph is not None:  # something failed, and the stream has to leave the capture all the same
                with suppress(RuntimeError):
                    self._end_piece()
            if collects:
                gc.enable()
        return actions

    def _begin_piece(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Another thread may use the device meanwhile, as the disk cache's does.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end_piece(self) -> Action:
        graph = self._graph
        assert graph is not None
        self._graph = None
        graph.capture_end()
        self._newest = graph
        return graph.replay

    def _release_cached(self) -> None:
        """Frees what the first run took, since the pool cannot use it and nothing can be freed during a capture."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Launches on a stream that can be captured, as the default one cannot, and keeps the two in order."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


def capture_for(card: Card) -> Capture:
    return Capture() if card.interpreted else GraphCapture()


def _run_each(actions: list[Action]) -> None:
    for action in actions:
        action()
