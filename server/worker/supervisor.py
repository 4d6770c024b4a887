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
_PATIENCE, _OWN_FAILURE, _KILL = 12, 4, 1
_SOUND_SECONDS = 60  # a worker that has lasted this long, or has answered a request, restores it
_RETRY_SECONDS = 0.5
_LOAD_FACTOR, _IMPORT_SECONDS = 4, 10


def warn_of_changed_files(error: FilesChangedError) -> None:
    message = f"{error} The model is loaded afresh, and no request goes on from the old files to the new."
    log.warning("model_files_changed", message=message, files=[str(path) for path in error.paths])


class Supervisor:
    def __init__(
        self,
        link: WorkerLink,
        worker: WorkerProcess,
        start: Start,
        stall_timeout: float,
        files: FileStamps,
    ) -> None:
        """`worker` is the first one, and ready. `start` is for its successors, and `files` are those that it loaded."""
        self.worker, self.files = worker, files
        self.failure: str | None = None  # why it has given up
        self._link, self._start = link, start
        self._stall_timeout = stall_timeout
        self.load_timeout = stall_timeout + _IMPORT_SECONDS + _LOAD_FACTOR * worker.load_seconds
        self._patience = _PATIENCE
        self._thread = ThreadPoolExecutor(1, "supervisor")  # the loop's own may all be tokenizing

    async def run(self, channel: WorkerChannel) -> None:
        """Returns only when it has given up, or the files have changed. However it ends, it leaves no worker."""
        try:
            while True:
                await self._see_out(channel)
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
            return await self._link.connect(*await self._load(), is_restart=False)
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

    async def _see_out(self, channel: WorkerChannel) -> None:
        """Waits for the worker's end, logs it, and lays the blame."""
        link, worker, loop = self._link, self.worker, asyncio.get_running_loop()
        born, answers = time.monotonic(), link.answers
        if stalled := await self._stalls(channel):
            ending, from_outside = f"made no progress for {self._stall_timeout:g} seconds", worker.is_stopped
            channel.close()
            await channel.lost.wait()
        else:
            ending, from_outside = await loop.run_in_executor(self._thread, worker.describe_end), worker.was_killed
        had_requests = link.witnesses
        log.error(
            "worker_stalled" if stalled else "worker_died",
            message=f"The worker process {ending}.",
            worker_pid=worker.pid,
            requests=had_requests,
            failed_requests=link.blame(ending, from_outside),
        )
        await loop.run_in_executor(self._thread, worker.end)  # its memory must be free before the next one loads
        if link.answers != answers or time.monotonic() - born > _SOUND_SECONDS:
            self._patience = _PATIENCE
        elif not had_requests:
            self._lose_patience(from_outside, f"The worker process keeps failing with no request. The last {ending}.")

    async def _stalls(self, channel: WorkerChannel) -> bool:
        """Waits until the worker is gone, or has work and stays silent."""
        silent = 0
        while silent < _LOOKS:
            reads, expected = channel.reads, self._link.busy or channel.owes_answer
            try:
                async with asyncio.timeout(self._stall_timeout / _LOOKS):
                    await channel.lost.wait()
                return False
            except TimeoutError:
                silent = silent + 1 if expected and channel.reads == reads else 0
        return True

    async def _replace(self) -> WorkerChannel:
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

    def _lose_patience(self, from_outside: bool, reason: str) -> None:
        self._patience -= _KILL if from_outside else _OWN_FAILURE
        if self._patience <= 0:
            raise StartupError(reason)

    def give_up(self, reason: str) -> None:
        self.failure = reason
        is_alone = not self._start.settings.get("models")
        outcome = "the server is stopping" if is_alone else "the model is unloaded"
        self._link.close(f"The model's worker process failed and could not be replaced, so {outcome}.")
        log.error(
            "worker_abandoned", message=f"{reason} {'The server stops' if is_alone else 'The model is unloaded'}."
        )
