"""Starts and ends the worker process, and holds the conversation that precedes serving."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

from config.errors import StartupError
from engine.messages import STAGE_FAILED_STATUS, STAGE_GONE_STATUS, FromWorker, Ready, Start, StartFailed
from engine.wire import Unframer, frame

_EXIT_SECONDS = 5
_KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class WorkerProcess(contextlib.AbstractContextManager["WorkerProcess"]):
    """One worker process, which starts importing at once and loads a model when `start` tells it which."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.unframer: Unframer[FromWorker] = Unframer(FromWorker)
        with theirs:
            # -P keeps a config.py in the current folder out of its imports. In a session of its own, it gets no Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.load_seconds = 0.0  # from `start` until it was ready
        self._started = 0.0
        self.loading_bytes = 0  # of the files that it was told to load

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def was_killed(self) -> bool:
        """Whether others are known to have ended it or one of its stages, rather than a fault of its own."""
        status = self._process.returncode
        return status is not None and (-status in _KILLS or status == STAGE_GONE_STATUS)

    @property
    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except (ChildProcessError, AttributeError):  # it has ended, or the system cannot tell
            return False

    @property
    def loading_seconds(self) -> float:
        """How long it has been loading its models. It is 0 before `start`, and once it is ready."""
        return time.monotonic() - self._started if self._started and not self.load_seconds else 0.0

    def kill(self) -> None:
        self._process.kill()  # it holds nothing to save, and may be deep in an import or a long step

    def end(self) -> None:
        """Kills the process, waits for it, and closes the socket."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that hangs in the kernel outlives SIGKILL
            self._process.wait(_EXIT_SECONDS)
        self.socket.close()

    def start(self, message: Start, file_bytes: int = 0) -> None:
        """Tells the worker what to load. `file_bytes` is the size of those files."""
        self.loading_bytes = file_bytes
        self._started = time.monotonic()
        with contextlib.suppress(ConnectionError):  # wait_until_ready reports how it ended
            self.socket.sendall(frame(message))

    def wait_until_ready(self) -> Ready:
        """Blocks until the worker has loaded its models. Raises StartupError if it cannot, or if it dies."""
        with contextlib.suppress(ConnectionError):
            while data := self.socket.recv(1 << 16):
                for message in self.unframer.feed(data):
                    if isinstance(message, StartFailed):
                        raise StartupError(message.message)
                    if isinstance(message, Ready):
                        self.load_seconds = time.monotonic() - self._started
                        return message
        raise StartupError(f"The worker process {self.describe_end()} while loading the model.")

    def describe_end(self) -> str:
        """How the worker ended, once its end of the socket has closed. Waits for the exit status."""
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL (which is also what the system does when memory runs out)"
        if status in (STAGE_FAILED_STATUS, STAGE_GONE_STATUS):
            return "lost one of its stages"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
