"""Replaces a worker that has died or stalled, and gives up when new ones are no use.

A successor serves exactly what the first worker did. So none is used once the model's files have changed.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import structlog

from config.errors import StartupError
from config.file_stamps import FilesChangedError, FileStamps
from engine.messages import Ready, Start
from server.worker.channel import WorkerChannel
from server.worker.link import BEING_RELOADED, WorkerLink
from server.worker.process import WorkerProcess

log = structlog.get_logger()

_LOOKS = 8  # for each stall-timeout. Counting looks, not seconds, forgives the time that this process stood still.
# Workers that fail with no request to blame use up this patience: three by themselves, or twelve by being killed.
_PATIENCE = 12
_OWN_FAILURE = 4
_KILL = 1
_SOUND_SECONDS = 60  # a worker that has lasted this long, or has answered a request, restores it
_RETRY_SECONDS = 0.5
_CLUSTER_RETRY_SECONDS = 2
_LOAD_FACTOR = 4  # a successor may take this many times as long to load as the first worker did
_FRESH_BYTES_PER_SECOND = 100e6  # of weights that the first worker found ready, and a successor does not
_IMPORT_SECONDS = 10


def warn_of_changed_files(error: FilesChangedError) -> None:
    message = f"{error} The model is loaded afresh, and no request goes on from the old files to the new."
    log.warning("model_files_changed", message=message, files=[str(path) for path in error.paths])


class Supervisor:
    """Watches one model's worker process, and starts a successor whenever it ends."""

    def __init__(
        self,
        link: WorkerLink,
        worker: WorkerProcess,
        start: Start,
        stall_timeout: float,
        files: FileStamps,
    ) -> None:
        """`worker` is the first one, and ready. `start` is for its successors, and `files` are those that it loaded."""
        self.worker = worker
        self.files = files
        self.failure: str | None = None  # why it has given up
        self._link = link
        self._start = start
        self._stall_timeout = stall_timeout
        self._is_on_cluster = bool(start.settings.get("ray_address"))
        load_seconds = worker.load_seconds
        if link.ready.maps_weights or self._is_on_cluster:  # a successor may have to pack, or a new node to download
            load_seconds = max(load_seconds, files.bytes / _FRESH_BYTES_PER_SECOND)
        self.load_timeout = stall_timeout + _IMPORT_SECONDS + _LOAD_FACTOR * load_seconds
        if self._is_on_cluster:
            self.load_timeout += stall_timeout  # for which a successor waits for room
        self._patience = _PATIENCE
        self._thread = ThreadPoolExecutor(1, "supervisor")  # the loop's own may all be tokenizing

    async def run(self, channel: WorkerChannel) -> None:
        """Replaces worker after worker, until it has given up or the files have changed.

        However it ends, it leaves no worker.
        """
        try:
            while True:
                await self._wait_for_end(channel)
                channel = await self._replace()
        except FilesChangedError as error:
            self.retire(error)
        except StartupError as error:
            self.give_up(str(error))
        except Exception as error:  # with nobody to watch the worker, requests could wait for ever
            log.exception("supervisor_failed", message="Supervising the worker met an internal error.")
            self.give_up(f"Supervising the worker process failed: {error!r}")
        finally:
            self.worker.end()

    async def resume(self) -> WorkerChannel:
        """Starts a successor to a worker that was ended on purpose. If that fails, it leaves no worker."""
        try:
            worker, ready = await self._load()
            return await self._link.connect(worker, ready, is_restart=False)
        except BaseException as error:
            self.worker.end()
            if isinstance(error, FilesChangedError):
                self.retire(error)
            if isinstance(error, OSError):
                raise StartupError(f"A new worker process did not start. {error}") from error
            raise

    def retire(self, error: FilesChangedError) -> None:
        """Ends the requests in flight, so that the link's owner can load the model afresh."""
        warn_of_changed_files(error)
        self._link.close_for_changed_files(BEING_RELOADED)

    async def _wait_for_end(self, channel: WorkerChannel) -> None:
        """Waits for the worker's end, logs it, and lays the blame."""
        link = self._link
        worker = self.worker
        loop = asyncio.get_running_loop()
        born = time.monotonic()
        answers_before = link.answers
        stalled = await self._stalls(channel)
        if stalled:
            ending = f"made no progress for {self._stall_timeout:g} seconds"
            from_outside = worker.is_stopped
            channel.close()
            await channel.lost.wait()
        else:
            ending = await loop.run_in_executor(self._thread, worker.describe_end)
            from_outside = worker.was_killed
        had_requests = link.witnesses
        failed_requests = link.blame(ending, from_outside)
        log.error(
            "worker_stalled" if stalled else "worker_died",
            message=f"The worker process {ending}.",
            worker_pid=worker.pid,
            requests=had_requests,
            failed_requests=failed_requests,
        )
        await loop.run_in_executor(self._thread, worker.end)  # its memory must be free before the next one loads
        if link.answers != answers_before or time.monotonic() - born > _SOUND_SECONDS:
            self._patience = _PATIENCE
        elif not had_requests:
            self._lose_patience(from_outside, f"The worker process keeps failing with no request. The last {ending}.")

    async def _stalls(self, channel: WorkerChannel) -> bool:
        """Waits until the worker has work and stays silent, which gives True, or until it is gone."""
        silent = 0
        while silent < _LOOKS:
            reads = channel.reads
            expected = self._link.busy or channel.owes_answer
            try:
                async with asyncio.timeout(self._stall_timeout / _LOOKS):
                    await channel.lost.wait()
                return False
            except TimeoutError:
                silent = silent + 1 if expected and channel.reads == reads else 0
        return True

    async def _replace(self) -> WorkerChannel:
        """Starts successors until one is ready, and connects to it. Raises StartupError when patience runs out.

        With stages on a Ray cluster it never does, since a node that is gone can come back.
        """
        started = time.monotonic()
        while True:
            try:
                worker, ready = await self._load()
                break
            except FilesChangedError:
                raise
            except (StartupError, OSError) as error:
                from_outside = isinstance(error, StartupError) and self.worker.was_killed
                await asyncio.get_running_loop().run_in_executor(self._thread, self.worker.end)
                log.error("worker_start_failed", message=f"A new worker process did not start. {error}")
                if self._is_on_cluster:
                    self._end_long_waits(time.monotonic() - started)
                    await asyncio.sleep(_CLUSTER_RETRY_SECONDS)
                else:
                    self._lose_patience(from_outside, f"The worker process cannot be started again. {error}")
                    await asyncio.sleep(_RETRY_SECONDS)
        channel = await self._link.connect(worker, ready)
        log.info(
            "worker_restarted",
            message="A new worker process is ready, and takes up the requests in flight.",
            worker_pid=self.worker.pid,
            restarts=self._link.restarts,
            seconds=round(time.monotonic() - started, 3),
        )
        return channel

    async def _load(self) -> tuple[WorkerProcess, Ready]:
        """Starts a successor. Raises FilesChangedError if the files changed at any time before it was ready."""
        worker = self.worker = WorkerProcess()

        def load() -> Ready:
            self.files.check()
            try:
                worker.start(self._start)
                ready = worker.wait_until_ready()
            finally:
                self.files.check()  # which also explains a failure better than its own words
            if ready.tower_failure and not self._link.ready.tower_failure:
                raise StartupError(f"It could not read images as the first one did, because {ready.tower_failure}.")
            return ready

        try:
            async with asyncio.timeout(self.load_timeout):
                return worker, await asyncio.get_running_loop().run_in_executor(self._thread, load)
        except TimeoutError:
            worker.kill()  # which frees the thread
            raise TimeoutError(f"It had not loaded the model after {self.load_timeout:.0f} seconds.") from None

    def _end_long_waits(self, outage_seconds: float) -> None:
        """Fails the requests that wait for a worker, once there has been none for `stall-timeout`."""
        if outage_seconds < self._stall_timeout:
            return
        reason = "The model's stages cannot be started on their cluster just now. Try again later."
        failed_requests = self._link.fail_waiting(reason, code="stages_unavailable")
        message = (
            f"The model's stages have not run for {outage_seconds:.0f} seconds, so the requests that wait for them "
            "fail. The server keeps trying to start them."
        )
        log.error("stages_unavailable", message=message, failed_requests=failed_requests)

    def _lose_patience(self, from_outside: bool, reason: str) -> None:
        self._patience -= _KILL if from_outside else _OWN_FAILURE
        if self._patience <= 0:
            raise StartupError(reason)

    def give_up(self, reason: str) -> None:
        """Fails every request, and logs that no worker will follow."""
        self.failure = reason
        is_alone = not self._start.settings.get("models")
        outcome = "the server is stopping" if is_alone else "the model is unloaded"
        self._link.close(f"The model's worker process failed and could not be replaced, so {outcome}.")
        consequence = "The server stops" if is_alone else "The model is unloaded"
        log.error("worker_abandoned", message=f"{reason} {consequence}.")
