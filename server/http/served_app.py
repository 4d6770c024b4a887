"""An ASGI application with its worker, from start to drain. It needs neither uvicorn nor a listening socket."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

import structlog
from starlette.types import ASGIApp, Receive, Scope, Send

from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from server.background import spawn
from server.worker.channel import WorkerChannel
from server.worker.link import SHUTTING_DOWN, WorkerLink
from server.worker.process import WorkerProcess
from server.worker.supervisor import Supervisor

log = structlog.get_logger()

_POLL_SECONDS = 0.05


class HostedApp(ABC):
    """Its host awaits `start`, serves it until told to stop or until `failure` is set, and then awaits `drain`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.settings = settings
        self._app = app
        self._unfinished = 0

    @property
    @abstractmethod
    def failure(self) -> str | None:
        """Why nothing can be served any more."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Refuses new work, lets the rest finish until the deadline or `hurry`, and fails what is left."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"  # probes and polls must not prolong a drain
        self._unfinished += is_work
        try:
            await self._app(scope, receive, send)
        finally:
            self._unfinished -= is_work

    async def _let_work_finish(self, hurry: Callable[[], bool]) -> None:
        now, seconds = asyncio.get_running_loop().time, self.settings.shutdown_timeout
        deadline = now() + seconds
        if self._unfinished and not (self.failure or hurry()):
            message = f"Stopping. Running requests have {seconds:g} seconds to finish; a second signal stops at once."
            log.info("draining", message=message, requests=self._unfinished)
        while self._unfinished and now() < deadline and not (hurry() or self.failure):
            await asyncio.sleep(_POLL_SECONDS)


class ServedApp(HostedApp):
    def __init__(self, app: ASGIApp, link: WorkerLink, settings: Settings, supervisor: Supervisor | None) -> None:
        super().__init__(app, settings)
        self.link = link
        self._supervisor = supervisor
        self._supervising: asyncio.Task[None] | None = None

    @property
    def failure(self) -> str | None:
        return self._supervisor.failure if self._supervisor else None

    @property
    def supervisor(self) -> Supervisor:
        assert self._supervisor, "Only an app with a real worker has one."
        return self._supervisor

    @property
    def worker(self) -> WorkerProcess:
        """The latest one."""
        return self.supervisor.worker

    @property
    def files(self) -> FileStamps:
        """The model's files, as they were when it was loaded."""
        return self.supervisor.files

    @property
    def files_changed(self) -> bool:
        """Whether it has stopped serving because the model must be loaded afresh. That is no failure."""
        return self.link.files_changed

    async def start(self) -> None:
        channel = await self.link.connect()
        if self._supervisor:
            self._supervise(channel)

    async def suspend(self) -> None:
        """Ends the worker, which frees its memory, and keeps the requests in flight for `resume`."""
        await self.link.blocks_written()
        await self._end_worker()

    async def resume(self) -> None:
        """Starts a worker that takes up the requests that `suspend` kept.

        Raises StartupError if it does not load. That is FilesChangedError if the model's files have changed, and the
        requests have then been ended.
        """
        self._supervise(await self.supervisor.resume())

    def retire(self, error: FilesChangedError) -> None:
        """Stops serving from files that have been superseded, although its worker lives."""
        if self._supervising:
            self._supervising.cancel()
        self.supervisor.retire(error)

    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Ends the worker too."""
        self.link.drain()
        try:
            await self._let_work_finish(hurry)
            await self.link.blocks_written(hurry)
        finally:
            self.link.close(SHUTTING_DOWN)
            await self._end_worker()

    def _supervise(self, channel: WorkerChannel) -> None:
        self._supervising = spawn("supervisor", self.supervisor.run(channel), self.supervisor.give_up)

    async def _end_worker(self) -> None:
        if supervising := self._supervising:
            supervising.cancel()  # before it can take the end of the connection for a death
            await self.link.disconnect()
            await asyncio.wait([supervising])
            self.worker.end()  # a task that is cancelled before its first step cleans nothing up
