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
from typing import NoReturn

import torch

from config.errors import StartupError
from config.logs import configure_logs, log_thread_failure, log_writer, name_model_in_logs
from config.settings import Settings
from engine.core import Engine
from engine.execution.later_stages import StageLostError
from engine.messages import STAGE_FAILED_STATUS, STAGE_GONE_STATUS, FromWorker, Pulse, Start, StartFailed, ToWorker
from engine.wire import Unframer, frame

_READ_BYTES = 1 << 20
_FLOOD_BYTES = 2 << 20  # of messages, after which a step comes first
_PULSES_PER_TIMEOUT = 4  # of stall-timeout
_LONGEST_PULSE_SECONDS = 60


class Inbox:
    """Reads the front end's messages from the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unframer: Unframer[ToWorker] = Unframer(ToWorker)
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._poller = select.poll()  # select() takes no descriptor above 1,023
        for source in (connection, self._wake_reader):
            self._poller.register(source, select.POLLIN)

    def wake(self) -> None:
        """Ends the wait in `receive`, or the next one. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it as well
            os.write(self._wake_writer, b"!")

    def receive(self, wait: bool) -> list[ToWorker]:
        """Returns the messages that have arrived. With `wait` that is at least one, unless `wake` comes first.

        A flood is taken in a little at a time, with a step after each.
        """
        messages: list[ToWorker] = []
        bytes_read = 0
        while wait or bytes_read < _FLOOD_BYTES:
            ready = dict(self._poller.poll(None if wait else 0))
            if not ready:
                break
            if self._wake_reader in ready:
                os.read(self._wake_reader, _READ_BYTES)
                wait = False
                continue
            data = self._connection.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            bytes_read += len(data)
            messages += self._unframer.feed(data)
            if messages:
                wait = False
        return messages


class _Outbox:
    """Writes messages to the socket, from any thread."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def send(self, message: FromWorker) -> None:
        with self._lock:
            self._connection.sendall(frame(message))


class _StepLoop:
    """Takes messages in and steps the engine, for as long as the process lives."""

    def __init__(self, engine: Engine, inbox: Inbox, outbox: _Outbox, stall_timeout: float) -> None:
        self._engine = engine
        self._inbox = inbox
        self._outbox = outbox
        self._pulse_seconds = min(stall_timeout / _PULSES_PER_TIMEOUT, _LONGEST_PULSE_SECONDS)
        self._is_idle = False  # waiting for a message, with no step to take

    def run(self) -> None:
        engine = self._engine
        threading.Thread(target=self._send_pulses, name="pulse", daemon=True).start()
        while True:
            self._is_idle = not engine.busy
            messages = self._inbox.receive(wait=self._is_idle)
            self._is_idle = False
            for message in messages:
                assert not isinstance(message, Start)
                engine.receive(message)
            step = engine.step()
            step.dropped_log_lines = log_writer().dropped
            self._outbox.send(step)

    def _send_pulses(self) -> None:
        """Tells the front end that the worker is getting on, when no step ends to say so.

        A pulse goes only if there has been progress, so that a hung step is as silent as a stopped process.
        """
        before = self._progress()
        with contextlib.suppress(ConnectionError):
            while True:
                time.sleep(self._pulse_seconds)
                now = self._progress()
                if now != before:
                    before = now
                    self._outbox.send(Pulse())

    def _progress(self) -> float:
        """A number that changes while the worker gets on."""
        if self._is_idle and self._engine.compiling:
            # Compiling shows no progress, but the front end has seen each grammar compile within a limit.
            return time.monotonic()
        return self._engine.progress


def _exit_on_hangup(connection: socket.socket) -> None:
    """Ends the process when the front end dies, even in the middle of loading weights or of a long step."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _exit_for_lost_stage(error: StageLostError) -> NoReturn:
    """Ends the process without waiting for its threads, of which a stage's may hang."""
    log_writer().flush()
    os._exit(STAGE_GONE_STATUS if error.from_outside else STAGE_FAILED_STATUS)


def _exit_on_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """Ends the process when one of its threads fails: without its pulse or its watch, it is better replaced."""
    if isinstance(failure.exc_value, StageLostError):
        _exit_for_lost_stage(failure.exc_value)
    log_thread_failure(failure)
    log_writer().flush()
    os._exit(1)


def _serve(connection: socket.socket) -> None:
    """Loads the models that the first message names, and serves them. It returns only if they cannot be loaded."""
    inbox = Inbox(connection)
    outbox = _Outbox(connection)
    [start] = inbox.receive(wait=True)
    assert isinstance(start, Start)
    settings = Settings.from_wire(start.settings)
    configure_logs(settings)
    name_model_in_logs(settings)
    threading.excepthook = _exit_on_thread_failure
    try:
        try:
            engine = Engine(settings, start, inbox.wake)
        finally:
            log_writer().flush()  # so that these lines come before the front end's, and before it ends this process
    except StartupError as error:
        outbox.send(StartFailed(str(error)))
        return
    gc.freeze()  # or each full collection would walk all of torch's objects in the middle of a step
    outbox.send(engine.ready())
    _StepLoop(engine, inbox, outbox, settings.stall_timeout).run()


def main() -> int:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    threading.Thread(target=_exit_on_hangup, args=(connection,), daemon=True).start()
    try:
        with torch.inference_mode():
            _serve(connection)
    except ConnectionError:
        return 0  # the front end has gone
    except StageLostError as error:
        _exit_for_lost_stage(error)
    return 1


if __name__ == "__main__":
    sys.exit(main())
