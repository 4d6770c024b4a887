"""Cuts embedding and reranking requests into pieces, and runs one piece between two steps of generation."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.embedding.bodies import EncoderInput
from engine.embedding.encoder import Encoder
from engine.kernels.interface import Backend
from engine.messages import Embed, Embedded, Failure
from engine.models.encoder_spec import Role
from engine.scheduling.batch_share import WorkerTurn
from engine.scheduling.lanes import Lanes
from engine.workloads.interface import Clock, StepReport, Workload, log_failed_step

Encode = Callable[[list[EncoderInput]], list[bytes]]  # from inputs to their vectors


class EmbeddingWorkload(Workload):
    """A worker's embedding and reranking models, each with a queue of its own."""

    def __init__(
        self, encoders: Mapping[Role, Encoder], backend: Backend, piece_tokens: int, lanes: Lanes | None, clock: Clock
    ) -> None:
        """`lanes` holds the sequences that share the worker's time, if the worker generates too."""
        self._encoders = encoders
        self._backend = backend
        self._lanes = lanes
        self._queues = {role: EmbeddingQueue(each.encode, piece_tokens, clock) for role, each in encoders.items()}

    @property
    def requests(self) -> int:
        """How many requests are yet to be answered."""
        return sum(len(queue) for queue in self._queues.values())

    @property
    def has_interactive_work(self) -> bool:
        return any(queue.has_interactive_work for queue in self._queues.values())

    @property
    def has_batch_work(self) -> bool:
        return any(queue.has_batch_work for queue in self._queues.values())

    @property
    def progress(self) -> int:
        return sum(encoder.progress for encoder in self._encoders.values())

    def submit(self, embed: Embed) -> None:
        self._queues[embed.role].submit(embed)

    def abort(self, request: int) -> None:
        for queue in self._queues.values():
            queue.abort(request)

    def run(self, turn: WorkerTurn, report: StepReport) -> None:
        contested = self._lanes is not None and self._lanes.for_turn(turn).busy
        for queue in self._queues.values():
            tokens_before = queue.encoded_tokens
            embedded, failures = queue.step(contested, turn.is_batch, turn.most_tokens)
            report.tokens += queue.encoded_tokens - tokens_before
            report.embedded += embedded
            report.failures += failures
            if failures:
                self._backend.wait()  # a broken GPU ends the worker, whose successor takes the requests up


@dataclass(slots=True, eq=False)
class _QueuedRequest:
    """A request, with the vectors that it has so far."""

    embed: Embed
    left: list[int]  # places among the inputs, the longest last, so that neighbours need little padding
    vectors: dict[int, bytes] = field(default_factory=dict)  # by place

    def answer(self) -> Embedded:
        return Embedded(self.embed.request, b"".join(self.vectors[place] for place in sorted(self.vectors)))


class _PieceEntry(NamedTuple):
    """One input of a piece, and where its vector belongs."""

    owner: _QueuedRequest
    place: int

    def to_input(self) -> EncoderInput:
        embed = self.owner.embed
        second = embed.seconds[self.place] if embed.seconds else None
        return EncoderInput(embed.inputs[self.place], embed.unpooled, second)


class EmbeddingQueue:
    """The requests for one model. Each step encodes a piece: some inputs, of one request or of several."""

    def __init__(self, encode: Encode, piece_tokens: int, clock: Clock) -> None:
        self.encoded_tokens = 0
        self._encode = encode
        self._piece_tokens = piece_tokens
        self._clock = clock
        self._requests: OrderedDict[int, _QueuedRequest] = OrderedDict()  # in the order of their turns
        self._pieces = 0
        self._last_piece: dict[str, int] = {}  # for each tenant, the last piece that it was first in
        self._rest_until = {False: 0.0, True: 0.0}  # for interactive work and for batch work

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def has_interactive_work(self) -> bool:
        return any(not each.embed.caller.background for each in self._requests.values())

    @property
    def has_batch_work(self) -> bool:
        return any(each.embed.caller.background for each in self._requests.values())

    def submit(self, embed: Embed) -> None:
        places = sorted(range(len(embed.inputs)), key=lambda place: len(embed.inputs[place]))
        self._requests[embed.request] = _QueuedRequest(embed, places)

    def abort(self, request: int) -> None:
        self._requests.pop(request, None)

    def step(
        self, contested: bool, background: bool = False, most_tokens: int | None = None
    ) -> tuple[list[Embedded], list[Failure]]:
        """Encodes one piece, and returns the requests that it completed and those that it failed.

        While the worker is `contested`, generation then gets as much time as the piece took.
        """
        candidates = [each for each in self._requests.values() if each.embed.caller.background == background]
        if not candidates:
            return [], []
        started = self._clock()
        if contested and started < self._rest_until[background]:
            return [], []

        piece = self._take_piece(candidates, most_tokens or self._piece_tokens)
        inputs = [entry.to_input() for entry in piece]
        owners = {entry.owner.embed.request: entry.owner for entry in piece}
        first = piece[0].owner.embed
        self.encoded_tokens += sum(len(each.tokens) for each in inputs)
        self._pieces += 1
        self._last_piece[first.caller.tenant] = self._pieces
        try:
            vectors = self._encode(inputs)
        except Exception as error:
            log_failed_step(len(owners))
            for request in owners:
                self.abort(request)
            message = f"The {first.role} model's step failed: {error!r}"
            return [], [Failure(request, message, among_others=len(owners) > 1) for request in owners]

        ended = self._clock()
        self._rest_until[background] = ended + (ended - started)
        for entry, vector in zip(piece, vectors, strict=True):
            entry.owner.vectors[entry.place] = vector
        complete = [request for request, owner in owners.items() if not owner.left]
        return [self._requests.pop(request).answer() for request in complete], []

    def _take_piece(self, candidates: list[_QueuedRequest], most_tokens: int) -> list[_PieceEntry]:
        """Takes as many inputs as fit, padding included, and at least one. Whoever is served goes to the back."""
        piece: list[_PieceEntry] = []
        width = 0
        for owner in sorted(candidates, key=self._rank):
            while owner.left:
                width = max(width, len(owner.embed.inputs[owner.left[-1]]))
                if piece and width * (len(piece) + 1) > most_tokens:
                    return piece
                piece.append(_PieceEntry(owner, owner.left.pop()))
                self._requests.move_to_end(owner.embed.request)
        return piece

    def _rank(self, queued: _QueuedRequest) -> tuple[int, str, int]:
        """Orders the requests: tenants take turns, and a priority counts only within one tenant."""
        caller = queued.embed.caller
        return self._last_piece.get(caller.tenant, 0), caller.tenant, caller.priority
