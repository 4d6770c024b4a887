"""A replica's side of a request: runs its handler, and gathers what the endpoint still lacks into pieces."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable

import structlog

from config.file_stamps import FileStamps
from server.background import in_thread, spawn
from server.errors import ApiError
from server.http.request_log import logging_errors
from server.inference.api_caller import ApiCaller
from server.inference.journal import Journal
from server.inference.reply import Reply
from server.registry.registry import ModelRegistry
from server.replicas.exchange import Piece, Progress, RelayedRequest

log = structlog.get_logger()

_MOST_EVENTS = 256  # of one piece, since the endpoint's event loop unpickles and sends them all at once
PAGE_SECONDS = 1.0  # between two pages of a journal that has no events to travel with


class Outbox:
    """Gathers a reply into pieces. What comes while one is on its way joins the next, as Ray's cost is by the piece.

    A reply that is carried on is written again from its start, and what the endpoint has of it is left out. A reply's
    last events or bytes travel with its end, so a successor never has to repeat their times or their floats.
    """

    def __init__(self, replica: str, journal: Journal, progress: Progress) -> None:
        self._replica = replica
        self._journal = journal
        self._events_to_skip = progress.events
        self._bytes_to_skip = progress.json_bytes
        self._streams = False
        self._unsent = deque[Piece]()
        self._grown = asyncio.Event()

    async def fill(self, reply: Reply, ends_replica: Callable[[ApiError], bool]) -> None:
        """Reads the reply to its end, however slowly the pieces are taken.

        An error that `ends_replica` is raised even in mid-stream, and the client is not told of it.
        """
        if not reply.streams:
            async with contextlib.aclosing(reply.whole()) as pieces:
                async for json in pieces:
                    skipped = min(self._bytes_to_skip, len(json))
                    self._bytes_to_skip -= skipped
                    if skipped < len(json):
                        self._open_piece().json.extend(memoryview(json)[skipped:])
            return
        async with contextlib.aclosing(reply.events()) as groups:
            async for events in groups:
                # Before the replay has caught up, the writer's last events would not fit what the client has.
                if reply.error and (ends_replica(reply.error) or self._events_to_skip):
                    raise reply.error
                if not self._streams:
                    self._streams = True
                    self._open_piece()  # even without events, it tells that the stream has begun
                skipped = min(self._events_to_skip, len(events))
                self._events_to_skip -= skipped
                for event in events[skipped:]:
                    self._open_piece().events.append(event)

    def end(self, caller: ApiCaller, refusal: ApiError | None) -> None:
        """Adds the end of the request, after all that there is."""
        last = self._unsent[-1] if self._unsent else self._open_piece()
        last.refusal = refusal
        last.log = caller.log

    def give_up(self) -> None:
        """Leaves the request to another replica, after all that there is."""
        self._open_piece().gives_up = True

    async def take(self) -> Piece:
        """Waits until there is something to send, and returns the oldest piece."""
        while not self._unsent:
            self._grown.clear()
            try:
                async with asyncio.timeout(PAGE_SECONDS):
                    await self._grown.wait()
            except TimeoutError:
                if self._journal.has_news:
                    self._open_piece()
        piece = self._unsent.popleft()
        if not piece.is_last:
            piece.page = self._journal.take_page()
        return piece

    def _open_piece(self) -> Piece:
        """The newest piece that has not been taken, or a new one if there is none with room."""
        if not self._unsent or len(self._unsent[-1].events) >= _MOST_EVENTS:
            self._unsent.append(Piece(self._replica, self._streams))
            self._grown.set()
        return self._unsent[-1]


class Answerer:
    """Answers the requests that reach one replica. It needs no Ray."""

    def __init__(self, models: ModelRegistry, replica: str, node: str) -> None:
        self._models = models
        self._replica = replica
        self._node = node
        self._lost_stages: str | None = None

    @property
    def failure(self) -> str | None:
        """Why the replica can serve no more, so that Ray has to replace it."""
        return self._models.failure or self._lost_stages

    async def answer(self, request: RelayedRequest) -> AsyncGenerator[Piece, None]:
        """Yields the reply to a request, from where its progress ends. Closing this is a disconnect."""
        if self.failure:  # Ray has yet to notice
            yield Piece(self._replica, gives_up=True)
            return
        progress = request.progress
        journal = Journal(
            progress.identity,
            progress.pages,
            was_accepted=progress.lost_replicas > 0,
            was_seen=bool(progress.events or progress.json_bytes),
            node=self._node,
            files=self._files,
        )
        caller = ApiCaller(request.request_id, request.tenant, journal=journal)
        if progress.lost_replicas:
            caller.log["lost_replicas"] = progress.lost_replicas
        outbox = Outbox(self._replica, journal, progress)
        spawn("request", self._run(request, caller, outbox), lambda reason: outbox.end(caller, ApiError(500, reason)))
        try:
            yield Piece(self._replica)
            while True:
                piece = await outbox.take()
                yield piece
                if piece.is_last or piece.gives_up:
                    return
        finally:
            caller.left.set()

    async def _run(self, request: RelayedRequest, caller: ApiCaller, outbox: Outbox) -> None:
        """Has the request's handler answer it, and puts the reply into the outbox."""
        refusal = None
        try:
            with logging_errors(caller):
                handler, body = await in_thread(request.unpacked)
                async with self._models.respond(handler, body, caller) as reply:
                    await outbox.fill(reply, self._ends_replica)
        except ApiError as error:
            refusal = error
        if refusal and self._ends_replica(refusal):
            outbox.give_up()  # and the replica that ends the request bills it
            return
        if "prompt_tokens" in caller.log:  # the endpoint never learns the counts if its client leaves before the end
            log.info("replica_usage", message=f"POST {request.path}", replica=self._replica, **caller.log)
        outbox.end(caller, refusal)

    def _ends_replica(self, error: ApiError) -> bool:
        """Whether this error is the replica's end, and no fault of the request.

        A single server would wait for its stages' nodes to come back, but a new replica may find room elsewhere.
        """
        if error.code == "stages_unavailable":
            self._lost_stages = error.message
        return error.status == 503 and self.failure is not None

    def _files(self) -> FileStamps:
        assert self._models.resident
        return self._models.resident.files
