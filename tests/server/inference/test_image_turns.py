"""Keys take turns wherever images queue in the front end."""

import asyncio
from types import SimpleNamespace

from config.settings import Settings
from engine.messages import Caller, Submit
from engine.sampling import Sampling
from server.inference.queue_limit import QueueLimit
from server.worker.dispatcher import Dispatcher
from server.worker.flights import Flight


def test_keys_take_turns_at_a_socket_that_each_request_fills():
    dispatcher, sent = Dispatcher(), []

    def send(message):
        sent.append(message.prompt[0])
        channel.writable = False

    dispatcher.attach(channel := SimpleNamespace(writable=True, send=send))
    for request, tenant in enumerate("aaaaabb"):
        dispatcher.offer(Flight(Submit(request, [request], Sampling(max_tokens=1), Caller(tenant)), None))
    for _ in range(6):
        channel.writable = True
        dispatcher.dispatch()
    assert sent == [0, 5, 1, 6, 2, 3, 4]


def test_one_keys_batch_lines_that_fetch_images_do_not_hold_up_anothers():
    queue, preparing = QueueLimit(Settings(), None), []

    async def prepare(tenant):
        async with queue.place(tenant, background=True):
            preparing.append(tenant)
            await asyncio.Event().wait()

    async def run():
        lines = [asyncio.create_task(prepare(tenant)) for tenant in "aaaab"]
        await asyncio.sleep(0)
        assert preparing == ["a", "a", "b"] and not any(line.done() for line in lines)

    asyncio.run(run())
