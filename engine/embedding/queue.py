"""Cuts embedding requests into pieces, and shares the worker's time between them and generation. Needs no torch."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.embedding.body import Input
from engine.failed_step import log_failed_step
from engine.messages import Embed, Embedded, Failure

Encode = Callable[[list[Input]], list[bytes]]  # to their vectors


@dataclass(slots=True, eq=False)
class _Job:
    embed: Embed
    left: list[int]  # places among the inputs, the longest last, so that neighbours need little padding
    vectors: dict[int, bytes] = field(default_factory=dict)

    def input(self, place: int) -> Input:
        embed = self.embed
        return Input(embed.inputs[place], embed.unpooled, embed.seconds[place] if embed.seconds else None)


class EmbeddingQueue:
    def __init__(self, encode: Encode, piece_tokens: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._encode = encode
        self._piece_tokens = piece_tokens
        self._clock = clock
        self._jobs: OrderedDict[int, _Job] = OrderedDict()  # in the order of their turns
        self._turns: dict[str, int] = {}  # for each tenant, the last piece that it was first in
        self._pieces = 0
        self._rest_until = {False: 0.0, True: 0.0}  # for interactive work and for batch work
        self.encoded_tokens = 0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def interactive(self) -> bool:
        return any(not job.embed.caller.background for job in self._jobs.values())

    @property
    def has_batch_work(self) -> bool:
        return any(job.embed.caller.background for job in self._jobs.values())

    def submit(self, embed: Embed) -> None:
        places = sorted(range(len(embed.inputs)), key=lambda place: len(embed.inputs[place]))
        self._jobs[embed.request] = _Job(embed, places)

    def abort(self, request: int) -> None:
        self._jobs.pop(request, None)

    def step(
        self, contested: bool, background: bool = False, most_tokens: int | None = None
    ) -> tuple[list[Embedded], list[Failure]]:
        """Encodes one piece. While the worker is `contested`, generation then gets as much time as that took."""
        started, lane = self._clock(), [job for job in self._jobs.values() if job.embed.caller.background == background]
        if not lane or (contested and started < self._rest_until[background]):
            return [], []
        piece = self._take_piece(lane, most_tokens or self._piece_tokens)
        self.encoded_tokens += sum(len(job.embed.inputs[place]) for job, place in piece)
        self._pieces += 1
        self._turns[piece[0][0].embed.caller.tenant] = self._pieces
        jobs = {job.embed.request: job for job, _ in piece}
        try:
            vectors = self._encode([job.input(place) for job, place in piece])
        except Exception as error:
            log_failed_step(len(jobs))
            for request in jobs:
                self.abort(request)
            message = f"The {piece[0][0].embed.role} model's step failed: {error!r}"
            return [], [Failure(request, message, among_others=len(jobs) > 1) for request in jobs]
        self._rest_until[background] = 2 * self._clock() - started
        for (job, place), vector in zip(piece, vectors, strict=True):
            job.vectors[place] = vector
        done = [self._jobs.pop(request) for request, job in jobs.items() if not job.left]
        return [Embedded(j.embed.request, b"".join(j.vectors[p] for p in sorted(j.vectors))) for j in done], []

    def _take_piece(self, jobs: list[_Job], most_tokens: int) -> list[tuple[_Job, int]]:
        """As many inputs as fit, padding included, and at least one. Whoever is served goes to the back."""
        piece: list[tuple[_Job, int]] = []
        width = 0
        for job in sorted(jobs, key=self._rank):
            while job.left:
                width = max(width, len(job.embed.inputs[job.left[-1]]))
                if piece and width * (len(piece) + 1) > most_tokens:
                    return piece
                piece.append((job, job.left.pop()))
                self._jobs.move_to_end(job.embed.request)
        return piece

    def _rank(self, job: _Job) -> tuple[int, str, int]:
        """Tenants take turns, and a priority counts only within one."""
        caller = job.embed.caller
        return self._turns.get(caller.tenant, 0), caller.tenant, caller.priority
