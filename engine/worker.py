"""The worker process: `python -m engine.worker FD`, where FD is its end of the socket pair.

It steps while there is work, and exits when the front end's end of the socket closes.
"""

import contextlib
import gc
import os
import select
import socket
import sys
import threading

import torch

from config.errors import StartupError
from config.logs import configure_logs
from config.settings import Settings
from engine.core import Engine
from engine.messages import Abort, Ready, Start, StartFailed, Submit, ToWorker
from engine.wire import Unframer, frame

_READ_BYTES = 1 << 20


class Inbox:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unframer: Unframer[ToWorker] = Unframer(ToWorker)

    def receive(self, wait: bool) -> list[ToWorker]:
        """All that has arrived, and with `wait` at least one message."""
        messages: list[ToWorker] = []
        while True:
            try:
                data = self._connection.recv(_READ_BYTES, 0 if wait and not messages else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return messages
            if not data:
                raise ConnectionResetError
            messages += self._unframer.feed(data)


def _exit_on_hangup(connection: socket.socket) -> None:
    """Notices the front end's death even in the middle of loading weights, or of a long step."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _serve(connection: socket.socket) -> int:
    inbox = Inbox(connection)
    [start] = inbox.receive(wait=True)
    assert isinstance(start, Start)
    settings = Settings.from_wire(start.settings)
    configure_logs(settings)
    try:
        engine = Engine(settings, start)
    except StartupError as error:
        connection.sendall(frame(StartFailed(str(error))))
        return 1
    gc.freeze()  # or each full collection would walk all of torch's objects in the middle of a step
    connection.sendall(frame(Ready(engine.plan.max_model_len, engine.cache_fields(), engine.stats())))
    while True:
        for message in inbox.receive(wait=not engine.busy):
            match message:
                case Submit():
                    engine.scheduler.submit(message)
                case Abort():
                    engine.scheduler.abort(message.request, message.choice)
        connection.sendall(frame(engine.step()))


def main() -> int:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    threading.Thread(target=_exit_on_hangup, args=(connection,), daemon=True).start()
    with contextlib.suppress(ConnectionError), torch.inference_mode():
        return _serve(connection)
    return 0


if __name__ == "__main__":
    sys.exit(main())
