"""Decode steps on inputs of a few fixed sizes, each captured once as a CUDA graph and then replayed."""

import gc
from collections.abc import Callable
from functools import partial

import torch

from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.attention import PagedAttention
from engine.kernels.cuda.states.tables import StateLayer, StateTables
from engine.kernels.interface import AttentionLayer, Layers

MOST_ROWS = 256  # beyond this, launches are too small a share of a step to be worth a graph
_WIDEST_SPAN = 17  # a token and the most drafts. Attention would read a longer one's history again for each row.
# Runs the launches once, and returns what runs them again.
Capture = Callable[[Callable[[], object]], Callable[[], object]]


def buckets(rows: int) -> list[int]:
    """Returns the batch sizes that get a graph, ascending, as far as is needed to cover `rows`."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, MOST_ROWS + 1, 32)]
    return [size for size, before in zip(sizes, [0, *sizes], strict=False) if before < rows]


class GraphCapture:
    """The `Capture` that makes CUDA graphs.

    All graphs share one pool: only one runs at a time, and none leaves a result in it.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, launch: Callable[[], object]) -> Callable[[], object]:
        # The first run compiles the kernels and gives cuBLAS its workspace for this stream, as no capture may.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            launch()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an older graph would spoil this capture
        try:
            # Our other threads never use the device, but a library's might.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                launch()
        finally:
            gc.enable()
        return graph.replay


def uncaptured(launch: Callable[[], object]) -> Callable[[], object]:
    """The `Capture` for Triton's interpreter. It repeats the first call's launches on its buffers, as a graph would."""
    launch()
    return launch


class BoundBatch(Batch):
    """The batch that a graph's layers get. It is empty, since the real one is in the kernels' buffers already."""


class FixedDecode:
    """A model's layers, replayed whenever the batch fits a bucket."""

    def __init__(
        self,
        layers: Layers,
        sizes: list[int],
        paged: PagedAttention,
        states: StateTables,
        capture: Capture,
        launches: dict[str, int],
    ) -> None:
        self._layers = layers
        self._sizes = sizes
        self._paged = paged
        self._states = states
        self._capture = capture
        self._launches = launches
        self._inputs: list[torch.Tensor] = []
        self._replays: dict[int, Callable[[], object]] = {}
        self._groups: list[AttentionLayer] = []  # one layer of each group of the cache
        self._state_groups: list[StateLayer] = []
        self._attention_calls = 0

    @torch.inference_mode()  # whatever the caller's mode, since buffers that were made in it can change only in it
    def __call__(self, batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        rows = len(inputs[0])
        size = next((size for size in self._sizes if size >= rows), None)
        if size is None or any(len(span.tokens) > _WIDEST_SPAN or span.together for span in batch.spans):
            return self._layers(batch, inputs)
        if not self._inputs:
            self._inputs = [x.new_zeros((self._sizes[-1], x.shape[1])) for x in inputs]
        for kept, x in zip(self._inputs, inputs, strict=True):
            kept[:rows] = x
        self._paged.bind(_token_by_token(batch), size, self._groups)
        self._states.bind(batch, size, self._state_groups)
        launches = self._launches["fused"]
        if size in self._replays:
            self._replays[size]()
        else:
            self._replays[size] = self._capture(partial(self._launch, BoundBatch([], batch.storage), size))
            self._groups = self._paged.bound_layers
            self._state_groups = self._states.bound_layers
        self._launches["fused"] = launches + self._attention_calls
        return self._inputs[0][:rows]

    def _launch(self, batch: BoundBatch, size: int) -> None:
        """Runs the layers on `size` rows of the fixed inputs.

        The padding rows hold anything, NaN too. No row reads another's values except through the cache.
        """
        before = self._launches["fused"]
        self._layers(batch, [kept[:size] for kept in self._inputs])
        self._attention_calls = self._launches["fused"] - before


def _token_by_token(batch: Batch) -> Batch:
    """Returns the batch with a span for each token, drafts included.

    A layer stores all its keys before it attends, so each token still sees those before it.
    """
    if len(batch.spans) == len(batch.tokens):
        return batch
    spans = [Span([token], at, span.tables) for span in batch.spans for at, token in enumerate(span.tokens, span.start)]
    return Batch(spans, batch.storage)
