"""A real `octavo ray` process, in a network namespace of its own, for tests to talk to."""

import contextlib
import socket

import httpx

from tests.e2e.live import PATIENCE, LiveServer, wait_until


class LiveRay(LiveServer):
    def __init__(self, namespace, model, flags, port=8000, env=None, cwd=None):
        environment = {"RAY_TMPDIR": namespace.folder, "RAY_AUTH_TOKEN": "only-for-this-test"} | (env or {})
        environment |= {f"RAY_SERVE_{who}_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "0.5" for who in ("HANDLE", "REPLICA")}
        super().__init__(model, [*flags, "--port", port], environment, cwd)
        self._command = [*namespace.enter, *("ray" if word == "serve" else word for word in self._command)]
        self.namespace, self.socket_path = namespace, namespace.socket_path(port)

    def __enter__(self):
        super().__enter__()
        transport = httpx.HTTPTransport(uds=self.socket_path)
        self.http = self._cleanup.enter_context(httpx.Client(base_url=self.url, timeout=PATIENCE, transport=transport))
        return self

    def wait_for(self, name):
        return {"worker_pid": None} | super().wait_for(name)

    def replicas(self):
        return self.stats()["replicas"]

    def started(self, replica):
        return wait_until(lambda: [e for e in self.events("replica_ready") if e["replica"] == replica], "its log")[0]

    @contextlib.contextmanager
    def connect(self, head, body=b""):
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(PATIENCE)
            client.connect(self.socket_path)
            client.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\n".encode() + body)
            yield client
