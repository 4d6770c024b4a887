"""The servers of a side-by-side run, each in a process of its own."""

import contextlib
import http.client
import json
import select
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import IO, Any, NamedTuple

import httpx
import uvloop

from server.commands.bench.driver import Driver
from server.commands.bench.workloads import WARM_UP, Body, Workload
from server.commands.client import ClientError, Endpoint

_PATIENCE = 600  # seconds for a server to load its model
_TOKENS_ALONE = 100  # that a stream makes before other work starts beside it


class Gaps(NamedTuple):
    """The milliseconds between a stream's tokens."""

    alone: float  # the median
    beside: float  # the median during other work
    worst: float  # during that work


class Contender(ABC):
    """A server in a process of its own, which can be timed on a workload."""

    _process: subprocess.Popen[str]

    def __init__(self, name: str, command: list[str]) -> None:
        self.name = name
        self._command = command
        self._cleanup = contextlib.ExitStack()

    def start(self, warm: bool = True) -> None:
        """Starts the server, and returns once it is idle. With `warm`, it first serves a few completions."""
        self._log: IO[bytes] = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with self._explained():
            self._launch()
            if warm:
                self._time(WARM_UP, "warm-up", None)

    def stop(self) -> None:
        self._cleanup.close()

    def seconds(self, workload: Workload, seed: str, limit: float | None) -> float | None:
        """Times a workload, or returns None if it takes longer than `limit`.

        The server is then restarted, since only that makes sure that the abandoned work has stopped.
        """
        with self._explained(), contextlib.suppress(TimeoutError):
            return self._time(workload, seed, limit)
        self._process.kill()
        self.stop()
        self.start()
        return None

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def _time(self, workload: Workload, seed: str, limit: float | None) -> float: ...

    def _spawn(self, flags: list[str], output: int | IO[bytes]) -> None:
        command = [*self._command, *flags]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=self._log, text=True)
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(self._process.terminate)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Ends the benchmark on a failure, with the end of the server's log."""
        try:
            yield
        except (ClientError, OSError) as error:
            self._log.seek(0)
            log = self._log.read()[-2000:].decode(errors="replace")
            raise SystemExit(f"{self.name} failed: {error}\n{log}".rstrip()) from None


class HttpServer(Contender):
    """A contender that speaks OpenAI's API: Octavo, or llama.cpp's server."""

    def _launch(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        self._spawn(["--host", "127.0.0.1", "--port", str(port)], self._log)
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self.url = f"http://127.0.0.1:{port}"
        endpoint = Endpoint(self.url, patience=3600)
        deadline = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ClientError):
                uvloop.run(endpoint.request("GET", "/health"))
                self._driver = Driver(endpoint, uvloop.run(endpoint.first_model()))
                return
            time.sleep(0.2)
        raise ClientError("It never became ready.")

    def post(self, path: str, body: Body) -> Any:
        """Sends a request and returns its JSON reply, on a connection that stays open, as an SDK's does."""
        if self._connection.sock and select.select([self._connection.sock], [], [], 0)[0]:
            self._connection.close()  # as the server has, after a pause
        self._connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        response = self._connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{self.name} answered {response.status}: {response.read()[:500]!r}")
        return json.loads(response.read())

    def gaps_beside(self, work: Callable[[], object]) -> Gaps:
        """Measures a stream's gaps alone, and then while `work` runs in a thread."""
        body = {
            "prompt": "One",
            "max_tokens": 4000,
            "ignore_eos": True,
            "logprobs": 0,
            "stream": True,
            "temperature": 2,
        }
        working = threading.Thread(target=work)
        times: list[float] = []
        with httpx.stream("POST", f"{self.url}/v1/completions", json=body, timeout=600, trust_env=False) as stream:
            for _ in filter(None, stream.iter_lines()):
                times.append(time.perf_counter())
                if len(times) == _TOKENS_ALONE:
                    working.start()
                if len(times) > _TOKENS_ALONE and not working.is_alive():
                    break
        gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
        alone = gaps[: _TOKENS_ALONE - 1]
        beside = gaps[_TOKENS_ALONE - 1 :]
        return Gaps(alone=statistics.median(alone), beside=statistics.median(beside), worst=max(beside))

    def _time(self, workload: Workload, seed: str, limit: float | None) -> float:
        return uvloop.run(self._driver.measure(workload, seed, limit=limit)).seconds


class OpenVino(Contender):
    """OpenVINO GenAI, driven through the pipes of `openvino_peer.py`."""

    def _launch(self) -> None:
        self._spawn([], subprocess.PIPE)

    def _time(self, workload: Workload, seed: str, limit: float | None) -> float:
        bodies = workload.bodies(seed)
        self._run(workload.primers(bodies), 1, None)
        return self._run(bodies, workload.clients, limit)

    def _run(self, bodies: list[Body], clients: int, limit: float | None) -> float:
        assert self._process.stdin and self._process.stdout
        print(json.dumps({"bodies": bodies, "clients": clients}), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], limit)[0]:
            raise TimeoutError
        answer = self._process.stdout.readline()
        if not answer:
            raise ClientError("Its process ended.")
        return float(answer)
