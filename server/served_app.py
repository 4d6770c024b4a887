"""An ASGI application with its worker, from start to drain. It needs neither uvicorn nor a listening socket."""

import asyncio
import contextlib
from collections.abc import Callable

import structlog
from starlette.types import ASGIApp, Receive, Scope, Send

from config.settings import Settings
from server.supervisor import Supervisor
from server.worker_link import SHUTTING_DOWN, WorkerLink

log = structlog.get_logger()

_POLL_SECONDS = 0.05


class ServedApp:
    """Its host awaits `start`, serves it until told to stop or until `failure` is set, and then awaits `drain`."""

    def __init__(self, app: ASGIApp, link: WorkerLink, settings: Settings, supervisor: Supervisor | None) -> None:
        self.link = link
        self.settings = settings
        self._app = app
        self._supervisor = supervisor
        self._supervising: asyncio.Task[None] | None = None
        self._unfinished = 0

    @property
    def failure(self) -> str | None:
        """Why nothing can be served any more."""
        return self._supervisor.failure if self._supervisor else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"  # probes and polls must not prolong a drain
        self._unfinished += is_work
        try:
            await self._app(scope, receive, send)
        finally:
            self._unfinished -= is_work

    async def start(self) -> None:
        channel = await self.link.connect()
        if self._supervisor:
            self._supervising = asyncio.create_task(self._supervisor.run(channel))

    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Refuses new work, lets the rest finish until the deadline or `hurry`, fails what is left, ends the worker."""
        self.link.drain()
        now, seconds = asyncio.get_running_loop().time, self.settings.shutdown_timeout
        deadline = now() + seconds
        if self._unfinished and not self.failure:
            message = f"Stopping. Running requests have {seconds:g} seconds to finish; a second signal stops at once."
            log.info("draining", message=message, requests=self._unfinished)
        try:
            while self._unfinished and now() < deadline and not (hurry() or self.failure):
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.link.close(SHUTTING_DOWN)
            if self._supervising:
                self._supervising.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await self._supervising
