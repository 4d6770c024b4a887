"""Loads a model afresh, front end and all, when its files have changed and it needs a new worker."""

import asyncio
import time
from collections.abc import Callable

import structlog
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from config.errors import StartupError, first_line
from config.file_stamps import FilesChangedError, FileStamps
from server.api.app import MODEL_ROUTERS
from server.background import beside, is_set_within, spawn
from server.http.guards import guard
from server.http.scope import OWN_CALL
from server.http.served_app import HostedApp, ServedApp
from server.inference.service import Service
from server.startup.assembly import assemble_beside, settled
from server.worker.link import BEING_RELOADED, SHUTTING_DOWN
from server.worker.process import WorkerProcess

log = structlog.get_logger()

_MODEL_PATHS = {route.path for router in MODEL_ROUTERS for route in router.routes if isinstance(route, APIRoute)}
_LOOK_SECONDS = 1
_RETRY_SECONDS = 60  # after which a load that failed is tried again, even from files that look the same


class ReloadingApp(HostedApp):
    """Passes each request to the latest load of one model.

    Between two loads, the routes that need no model are still answered by the last one. The others wait for the next,
    or else get the last one's 503.
    """

    def __init__(self, app: ServedApp, service: Service, guarded: bool = True) -> None:
        """`app` and `service` are the first load. Without `guarded`, the host checks keys and logs requests."""
        settings = app.settings
        super().__init__(
            guard(self._answer, settings, service.metrics.count_reply) if guarded else self._answer, settings
        )
        self.current, self._service = app, service
        self._attempt_ended = asyncio.Event()  # stays set while nothing is worth waiting for
        self._waiting = 0
        self._failure: str | None = None
        self._reloading: asyncio.Task[None] | None = None

    @property
    def failure(self) -> str | None:
        return self._failure or self.current.failure

    async def start(self) -> None:
        await self.current.start()
        self._reloading = spawn("reload", self._reload_when_needed(), self.give_up)

    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        if self._reloading:
            self._reloading.cancel()
            await asyncio.wait([self._reloading])
        if self.current.files_changed:
            self.current.link.close_for_changed_files(SHUTTING_DOWN)
        self._attempt_ended.set()
        await self.current.drain(hurry)

    def give_up(self, reason: str) -> None:
        """Has the host stop, since the model would not be loaded afresh when it has to be."""
        self._failure = reason

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.current.files_changed and self._may_wait(scope):
            self._waiting += 1
            try:
                await is_set_within(self._attempt_ended, self.current.supervisor.load_timeout)
            finally:
                self._waiting -= 1
        await self.current(scope, receive, send)

    def _may_wait(self, scope: Scope) -> bool:
        """Stored work does its own waiting, which it can break off."""
        needs_model = scope.get("method") == "POST" and scope["path"] in _MODEL_PATHS
        return needs_model and OWN_CALL not in scope and self._waiting < self.settings.max_waiting_requests

    async def _reload_when_needed(self) -> None:
        while True:
            await self.current.link.closes()
            if not self.current.files_changed:
                return
            started = time.monotonic()
            await self.current.drain(hurry=lambda: True)  # its worker's memory must be free before the next is planned
            self._service.close()
            self.current, self._service = await self._load_at_last()
            self._attempt_ended.set()
            self._attempt_ended = asyncio.Event()
            log.info(
                "model_reloaded",
                message=f"{self._service.model_name} has been loaded afresh, and is ready.",
                worker_pid=self.current.worker.pid,
                max_model_len=self._service.max_model_len,
                seconds=round(time.monotonic() - started, 3),
            )

    async def _load_at_last(self) -> tuple[ServedApp, Service]:
        """Tries until it succeeds. Files that do not load may be half written, and a restart would not mend them."""
        earlier = self.current.files
        while True:
            files = await settled(earlier)
            try:
                return await self._load()
            except FilesChangedError as error:
                earlier |= error.files  # a link may lead to another folder by now
                continue
            except StartupError as error:
                cause = str(error)
            except Exception as error:  # a library may meet a half-written file with any error
                cause = f"{first_line(error)}."
            if not await beside(files.changed):
                await self._wait_for_mending(files, cause)

    async def _load(self) -> tuple[ServedApp, Service]:
        worker = WorkerProcess()
        try:
            app, service = await assemble_beside(self.settings, worker)
            service.metrics, service.responses = self._service.metrics, self._service.responses
            service.metrics.follow(service.link)
            await app.start()
        except BaseException:
            worker.end()
            raise
        return app, service

    async def _wait_for_mending(self, files: FileStamps, cause: str) -> None:
        """Refuses requests with the cause, until the files change or it is time to try them again."""
        message = f"The model's files have changed, and cannot be loaded as they are. {cause}"
        log.error("model_reload_failed", message=f"{message} They are tried again as soon as they change.")
        self.current.link.close_for_changed_files(message)
        self._attempt_ended.set()
        deadline = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < deadline and not await beside(files.changed):
            await asyncio.sleep(_LOOK_SECONDS)
        self.current.link.close_for_changed_files(BEING_RELOADED)
        self._attempt_ended = asyncio.Event()
