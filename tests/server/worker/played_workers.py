"""Workers that a test plays by hand over real sockets, and requests to send them."""

import asyncio
import socket
import threading

from engine.messages import Caller, FromWorker, Ready, Step, ToWorker
from engine.sampling import Sampling
from engine.wire import Unframer, frame
from tests.server.scripted import STATS

READY = Ready(64, {}, STATS)


class Worker:
    pid, load_seconds, was_killed, is_stopped, loads = 1, 0, True, False, True

    def __init__(self):
        self.socket, self.theirs = socket.socketpair()
        self.theirs.setblocking(False)
        self.unframer, self._inbox, self._killed = Unframer(FromWorker), Unframer(ToWorker), threading.Event()

    def start(self, *_):
        pass

    def wait_until_ready(self):
        if not self.loads:
            self._killed.wait()
        return READY

    def describe_end(self):
        return "ended"

    def kill(self):
        self._killed.set()
        self.theirs.close()

    def end(self):
        self.kill()
        self.socket.close()

    def heard(self):
        messages = []
        try:
            while data := self.theirs.recv(1 << 20):
                messages += self._inbox.feed(data)
        except BlockingIOError:
            pass
        return messages

    def say(self, outputs, stats=STATS, **more):
        self.theirs.sendall(frame(Step(outputs, [], stats, **more)))


class Request:
    def __init__(self, link, prompt, n=1, tenant=""):
        self.link, self.outputs, self.error = link, [], None
        self.id = link.submit(prompt, Sampling(max_tokens=9999, n=n, prompt_logprobs=0), Caller(tenant), self)

    def on_output(self, output):
        self.outputs.append(output)

    def fail(self, error):
        self.error = error
        self.link.abort(self.id)
        self.link.forget(self.id)


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)
