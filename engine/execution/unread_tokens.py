"""Lets a step compute on tokens that have been drawn on the device, and that the host has not read."""

import torch

from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend, StartedDraws


class UnreadTokens:
    """The draws whose tokens one step takes as input: those of the step before it, and its own drafts.

    Among a span's tokens or a work's drafts, the negative number `~i` refers to the i-th of all these tokens.
    """

    def __init__(self, backend: Backend, vocabulary: int, stay_on_device: bool) -> None:
        """Unless they `stay_on_device`, tokens are read as soon as they are drawn, and nothing refers to them."""
        self._backend = backend
        self._vocabulary = vocabulary
        self._stay_on_device = stay_on_device
        self._draws: list[StartedDraws] = []
        self._count = 0

    def add(self, draws: StartedDraws) -> list[int]:
        """Returns what stands for each of these tokens. A draw that has failed counts as token 0."""
        if not self._stay_on_device:
            return _tokens(draws)
        first = self._count
        self._draws.append(draws)
        self._count += len(draws.tokens)
        return [~place for place in range(first, self._count)]

    def batch(self, spans: list[Span], storage: SlabStorage, vocabulary: int | None = None) -> Batch:
        """Makes a batch of the spans, with tokens in place of references. A draft model gives its `vocabulary`."""
        batch = Batch(spans, storage)
        if self._draws and any(span.tokens[-1] < 0 or span.tokens[0] < 0 for span in spans):
            parts = [draws.tokens for draws in self._draws]
            drawn = parts[0] if len(parts) == 1 else torch.cat(parts)
            batch.tokens = self._backend.hand_on(batch.tokens, drawn, vocabulary or self._vocabulary)
        return batch

    def read(self) -> list[int]:
        """Returns all the tokens, and waits for any that have not come back."""
        return [token for draws in self._draws for token in _tokens(draws)]


def _tokens(draws: StartedDraws) -> list[int]:
    return [max(0, token) for token, _ in draws.read()]
