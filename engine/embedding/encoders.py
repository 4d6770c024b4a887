"""A worker's embedding and reranking models, each with its queue."""

from engine.embedding.encoder import Encoder
from engine.embedding.queue import EmbeddingQueue
from engine.messages import Embed, Embedded, Failure
from engine.models.encoder_spec import Role


class Encoders:
    def __init__(self, encoders: dict[Role, Encoder], piece_tokens: int) -> None:
        self._encoders = encoders
        self._queues = {role: EmbeddingQueue(each.encode, piece_tokens) for role, each in self._encoders.items()}

    def __len__(self) -> int:
        """The requests that they have."""
        return sum(map(len, self._queues.values()))

    @property
    def interactive(self) -> bool:
        """Whether any of those is not batch work."""
        return any(queue.interactive for queue in self._queues.values())

    @property
    def has_batch_work(self) -> bool:
        return any(queue.has_batch_work for queue in self._queues.values())

    @property
    def encoded_tokens(self) -> int:
        return sum(queue.encoded_tokens for queue in self._queues.values())

    @property
    def progress(self) -> int:
        return sum(each.progress for each in self._encoders.values())

    def submit(self, embed: Embed) -> None:
        self._queues[embed.role].submit(embed)

    def abort(self, request: int) -> None:
        for queue in self._queues.values():
            queue.abort(request)

    def step(
        self, contested: bool, background: bool, most_tokens: int | None = None
    ) -> tuple[list[Embedded], list[Failure]]:
        steps = [queue.step(contested, background, most_tokens) for queue in self._queues.values()]
        return [each for done, _ in steps for each in done], [each for _, failed in steps for each in failed]
