import asyncio
import threading

from structlog.testing import capture_logs

from server.background import in_thread, spawn


def test_a_task_that_dies_is_logged_and_releases_its_dependants_but_a_cancelled_one_is_no_news():
    async def fail():
        raise ValueError("broken")

    async def main():
        tasks = [spawn("doomed", fail(), told.append), spawn("idle", asyncio.sleep(600), told.append)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)

    told = []
    with capture_logs() as events:
        asyncio.run(main())
    assert told == ["The background task 'doomed' ended on an internal error."]
    assert [(event["event"], str(event["exc_info"])) for event in events] == [("task_failed", "broken")]


def test_cancelled_work_keeps_its_place_until_its_thread_is_free():
    begun, released = threading.Event(), threading.Event()

    async def main():
        task = asyncio.create_task(in_thread(lambda: (begun.set(), released.wait())))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        done, _ = await asyncio.wait([task], timeout=0.05)
        released.set()
        await asyncio.wait([task])
        return done, task.cancelled()

    assert asyncio.run(main()) == (set(), True)
