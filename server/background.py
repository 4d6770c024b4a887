"""Work beside a request's own task: in a task that cannot die unnoticed, in a thread, or until an interruption."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import structlog

from server.errors import ApiError

log = structlog.get_logger()

Result = TypeVar("Result")

_running: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
_threads = ThreadPoolExecutor(thread_name_prefix="request")


def spawn(name: str, work: Coroutine[Any, Any, None], on_failure: Callable[[str], object]) -> asyncio.Task[None]:
    """Starts a task that nobody awaits, and logs it if it fails.

    `on_failure` then gets a sentence, and must release whoever depends on the task.
    """

    def ended(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            message = f"The background task {name!r} ended on an internal error."
            log.error("task_failed", message=message, task=name, exc_info=error)
            on_failure(message)

    task = asyncio.create_task(work, name=name)
    _running.add(task)
    task.add_done_callback(ended)
    return task


async def in_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Runs the work in a thread, and returns its result.

    Once begun, the work is awaited even if this is cancelled, so a request keeps its place in the queue for as long as
    its thread runs.
    """
    job = _threads.submit(work, *arguments)
    try:
        return await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        if not job.cancel():
            await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)
        raise


def beside(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """Runs the work in a thread that does not keep the server from stopping, since it may be deep in a download."""
    done = Future[Result]()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()
    threading.Thread(target=contextvars.copy_context().run, args=[run], name="load", daemon=True).start()
    return asyncio.wrap_future(done)


async def unless(work: Coroutine[Any, Any, Result], *interruptions: Coroutine[Any, Any, ApiError]) -> Result:
    """The work's result. If an interruption comes first, the work is cancelled and that error is raised."""
    task = asyncio.create_task(work)
    others = [asyncio.create_task(each) for each in interruptions]
    tasks: list[asyncio.Task[Any]] = [task, *others]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise next(each.result() for each in others if each.done())
    finally:
        for each in tasks:
            each.cancel()


async def is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits for the event, and returns whether it was set in time. With None there is no limit."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def first_set(*events: asyncio.Event) -> None:
    """Waits until any of the events is set."""
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
