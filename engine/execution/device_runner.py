"""The end of a step on a GPU: all scoring and sampling is launched first, and comes back in one transfer.

A row after a draft matters only if that draft is accepted, and then all that its draw depends on is known
beforehand. So every row is drawn at once, and the host drops those after a rejection. A grammar is the exception:
its next mask needs the last token, so each draft that it accepts costs one more transfer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cache.storage import SlabStorage
from engine.execution.device_sampler import DeviceSampler
from engine.execution.runner import Entrant, Runner, Scoring, check_scores
from engine.execution.sampler import Turn
from engine.execution.step import SCORED_ROWS
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.logprobs import read_scores, score
from engine.kernels.cuda.transfer import download, upload
from engine.models.interface import Model
from engine.sampling import Logprob
from engine.speculation.draft_model import ModelDrafter


class _Readback:
    """Tensors that are wanted on the host, each group with whoever reads it."""

    def __init__(self) -> None:
        self._wanted: list[tuple[list[torch.Tensor], Callable[[list[Any]], None]]] = []

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def add(self, tensors: list[torch.Tensor], read: Callable[[list[Any]], None]) -> None:
        self._wanted.append((tensors, read))

    def fetch(self) -> None:
        wanted, self._wanted = self._wanted, []
        values = iter(download([tensor for tensors, _ in wanted for tensor in tensors]) if wanted else [])
        for tensors, read in wanted:
            read([next(values) for _ in tensors])


class DeviceRunner(Runner):
    _sampler: DeviceSampler

    def __init__(
        self, model: Model, backend: CudaBackend, storage: SlabStorage, vocabulary: int, drafter: ModelDrafter | None
    ) -> None:
        super().__init__(model, backend, storage, vocabulary, drafter)
        self._sampler = DeviceSampler(backend, vocabulary)
        self._card = backend.card

    def _conclude(
        self, hidden: torch.Tensor, scoring: list[Scoring], drawing: list[int], entrants: list[Entrant]
    ) -> None:
        readback = _Readback()
        for place, window, result in scoring:
            count = window.sequence.sampling.prompt_logprobs or 0
            for logits, tokens in self._prompt_logits(hidden[place:], window):
                self._score_into(result.prompt_logprobs, readback, logits, self._upload(tokens), [count] * len(tokens))
        if drawing:
            logits, depth = self._model.logits(hidden[self._upload(drawing)] if scoring else hidden), 0
            while entrants:
                entrants = self._round(readback, logits, entrants, depth)
                depth += 1
        elif readback:
            readback.fetch()
        else:
            self._card.wait()  # prompts are paced by the time that a step takes
        for _, _, result in scoring:
            check_scores(result)

    def _round(self, readback: _Readback, logits: torch.Tensor, entrants: list[Entrant], depth: int) -> list[Entrant]:
        """Draws all that can be drawn without the host, and returns the entrants that go on to another round."""
        turns = [(entrant, turn) for entrant in entrants for turn in _turns(entrant, depth)]
        turns.sort(key=lambda pair: pair[0].sequence.sampling.logprobs is None)
        counts = [count for entrant, _ in turns if (count := entrant.sequence.sampling.logprobs) is not None]
        tokens: list[int] = []
        logprobs: list[Logprob] = []  # of the first turns
        if turns:
            drawn = self._sampler.launch(logits, [turn for _, turn in turns])
            readback.add([drawn], lambda values: tokens.extend(values[0]))
            for first in range(0, len(counts), SCORED_ROWS):
                chunk = slice(first, min(first + SCORED_ROWS, len(counts)))
                rows = logits.index_select(0, self._upload([turn.row for _, turn in turns[chunk]]))
                self._score_into(logprobs, readback, rows, drawn[chunk], counts[chunk])
        readback.fetch()

        going = {entrant.sequence: entrant for entrant, _ in turns}
        for place, ((entrant, turn), token) in enumerate(zip(turns, tokens, strict=True)):
            if entrant.sequence in going:
                if not entrant.take(token, turn.row - entrant.row):
                    del going[entrant.sequence]
                if token >= 0 and place < len(logprobs):
                    entrant.drawn.logprobs.append(logprobs[place])
        return list(going.values())

    def _score_into(
        self, into: list[Logprob], readback: _Readback, logits: torch.Tensor, tokens: torch.Tensor, counts: list[int]
    ) -> None:
        readback.add(score(logits, self._sampler.vocabulary, tokens, max(counts)), partial(_extend, into, counts))

    def _upload(self, values: list[int]) -> torch.Tensor:
        return upload(torch.tensor(values), self._card.device)


def _extend(logprobs: list[Logprob], counts: list[int], scores: list[Any]) -> None:
    logprobs += read_scores(scores, counts)


def _turns(entrant: Entrant, depth: int) -> list[Turn]:
    if entrant.sequence.constraint:
        return [turn] if (turn := entrant.turn(depth)) else []
    return [Turn(entrant.row + at, entrant.sequence, entrant.drafts[:at]) for at in range(len(entrant.drafts) + 1)]
