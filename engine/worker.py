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
import time

import torch

from config.errors import StartupError
from config.logs import configure_logs, log_thread_failure, log_writer, name_model_in_logs
from config.settings import Settings
from engine.core import Engine
from engine.encoder_core import EncoderEngine
from engine.messages import FromWorker, Pulse, Start, StartFailed, ToWorker
from engine.pulse import start_pulse
from engine.wire import Unframer, frame

_READ_BYTES, _FLOOD_BYTES = 1 << 20, 2 << 20


class Inbox:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unframer: Unframer[ToWorker] = Unframer(ToWorker)
        self._alarm, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self._poller = select.poll()  # select() takes no descriptor above 1,023
        for source in (connection, self._alarm):
            self._poller.register(source, select.POLLIN)

    def wake(self) -> None:
        """Ends the wait in `receive`, or the next one. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):  # it has been rung enough
            os.write(self._bell, b"!")

    def receive(self, wait: bool) -> list[ToWorker]:
        """All that has arrived, and with `wait` at least one message, unless `wake` comes first.

        A flood is taken in a little at a time, with a step after each.
        """
        messages: list[ToWorker] = []
        read = 0
        while (wait or read < _FLOOD_BYTES) and (ready := dict(self._poller.poll(None if wait else 0))):
            if self._alarm in ready:
                os.read(self._alarm, _READ_BYTES)
                wait = False
                continue
            data = self._connection.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            read += len(data)
            messages += self._unframer.feed(data)
            wait = wait and not messages
        return messages


def _exit_on_hangup(connection: socket.socket) -> None:
    """Notices the front end's death even in the middle of loading weights, or of a long step."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _exit_on_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """Without its pulse or its watch on the front end, this worker is better replaced."""
    log_thread_failure(failure)
    log_writer().flush()
    os._exit(1)


def _serve(connection: socket.socket) -> int:
    inbox, sending, idle = Inbox(connection), threading.Lock(), False

    def send(message: FromWorker) -> None:
        with sending:
            connection.sendall(frame(message))

    def progress() -> float:
        # Compiling shows no progress, but the front end has seen each grammar compile within a limit.
        return time.monotonic() if idle and engine.compiling else engine.progress

    [start] = inbox.receive(wait=True)
    assert isinstance(start, Start)
    settings = Settings.from_wire(start.settings)
    configure_logs(settings)
    name_model_in_logs(settings)
    threading.excepthook = _exit_on_thread_failure
    try:
        try:
            engine = Engine(settings, start, inbox.wake) if start.generator else EncoderEngine(settings, start)
        finally:
            log_writer().flush()  # so that these lines come before the front end's, and before it ends this process
    except StartupError as error:
        send(StartFailed(str(error)))
        return 1
    gc.freeze()  # or each full collection would walk all of torch's objects in the middle of a step
    send(engine.ready())
    start_pulse(progress, lambda: send(Pulse()), settings.stall_timeout)
    while True:
        idle = not engine.busy
        messages = inbox.receive(wait=idle)
        idle = False
        for message in messages:
            assert not isinstance(message, Start)
            engine.receive(message)
        step = engine.step()
        step.dropped_log_lines = log_writer().dropped
        send(step)


def main() -> int:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    threading.Thread(target=_exit_on_hangup, args=(connection,), daemon=True).start()
    with contextlib.suppress(ConnectionError), torch.inference_mode():
        return _serve(connection)
    return 0


if __name__ == "__main__":
    sys.exit(main())
