"""One model among several: loads it, unloads it, and keeps its counts from one load to the next."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, TypeVar

import structlog

from config.errors import StartupError
from config.settings import Settings
from server.fleet.survey import Surveyed
from server.http.served_app import ServedApp
from server.inference.metrics import Metrics
from server.inference.response_store import ResponseStores
from server.inference.service import Service
from server.startup.assembly import assemble
from server.worker.process import WorkerProcess

log = structlog.get_logger()
Result = TypeVar("Result")
State = Literal["unloaded", "waiting", "loading", "loaded", "unloading", "failed"]

_IMPORT_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60, 10 << 20  # by which a worker that never finishes loading is told


class Member:
    def __init__(self, settings: Settings, surveyed: Surveyed | None, responses: ResponseStores) -> None:
        self.settings, self.name, self.surveyed = settings, settings.model_names[0], surveyed
        self.state: State = "unloaded"
        self.app: ServedApp | None = None
        self.service: Service | None = None
        self.metrics: Metrics | None = None  # from its first load on
        self.waiting = self.busy = self.loads = self.failures = 0
        self.last_used = self.failed_at = 0.0
        self.failure = ""
        self.yielding = False  # it takes no further request, since another model has long waited for its memory
        self._responses = responses
        self._worker: WorkerProcess | None = None

    @property
    def holds_memory(self) -> bool:
        return self.state in ("loading", "loaded", "unloading")

    @property
    def is_idle(self) -> bool:
        return self.state == "loaded" and not self.busy and (self.yielding or not self.waiting)

    async def load(self) -> None:
        assert self.surveyed
        settings, started = self.surveyed.settings, time.monotonic()
        self.state, self._worker = "loading", (worker := WorkerProcess())
        log.info("model_loading", message=f"Loading {self.name}.", share_bytes=self.surveyed.share)
        patience = settings.stall_timeout + _IMPORT_SECONDS + self.surveyed.plan.parts_bytes / _SLOWEST_BYTES_PER_SECOND
        assembled = beside(lambda: assemble(settings, worker, guarded=False))
        try:
            while not (await asyncio.wait([assembled], timeout=1))[0]:
                if worker.loading_seconds > patience:
                    raise StartupError(f"The worker process had not loaded the model after {patience:.0f} seconds.")
        finally:
            assembled.cancel()
        self.app, self.service = assembled.result()
        self.metrics = self.service.metrics = self.metrics or self.service.metrics
        self.metrics.follow(self.service.link)
        self.service.responses = self._responses
        await self.app.start()
        self.state, self.loads, self.last_used = "loaded", self.loads + 1, time.monotonic()
        fields = {"worker_pid": worker.pid, "max_model_len": self.service.max_model_len}
        log.info("model_ready", message=f"{self.name} is ready.", seconds=round(self.last_used - started, 3), **fields)

    async def unload(self) -> None:
        """Returns once its memory is free. It fails any request that it still has."""
        app, service, worker = self.app, self.service, self._worker
        self.state, self.app, self.service, self._worker = "unloading", None, None, None
        try:
            if app and service:
                await service.link.blocks_written()
                await app.drain(hurry=lambda: True)
                service.close()
        finally:
            if worker:
                worker.end()
            self.state, self.yielding = "unloaded", False

    def fail(self, reason: str) -> None:
        self.state, self.failure, self.failed_at, self.failures = "failed", reason, time.monotonic(), self.failures + 1
        message = f"{self.name} cannot be served, and is tried again when it is asked for. {reason}"
        log.error("model_failed", message=message, model_name=self.name)


def beside(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """In a thread that does not keep the server from stopping, since it may be deep in a download."""
    done = Future[Result]()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()
    threading.Thread(target=contextvars.copy_context().run, args=[run], name="load", daemon=True).start()
    return asyncio.wrap_future(done)
