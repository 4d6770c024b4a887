"""One replica: a served app with its own worker, inside a Ray actor."""

import asyncio
import contextlib
import gc
import importlib
import os
from collections.abc import AsyncIterator
from typing import Any

import ray
import structlog
from ray import serve
from starlette.types import Message

from config.logs import configure_logs, startup_warnings
from config.settings import Settings
from server.background import spawn
from server.http.request_log import log_fields
from server.replicas.exchange import Call, Piece
from server.startup.assembly import assemble_at_start
from server.startup.transformers_import import prepare_transformers
from server.worker.process import WorkerProcess

log = structlog.get_logger()


def _keep_to_loopback() -> None:
    """After the constructor, Ray Serve opens a port for calls on every address, and has no setting for it."""
    module: Any = importlib.import_module("ray.serve._private.replica")
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


class Replica:
    async def __init__(self, fields: dict[str, Any], folder: str) -> None:  # type: ignore[misc]
        """Ray Serve awaits this. The worker ends with this process, however that ends, as its socket closes."""
        settings, context = Settings.from_wire(fields), serve.get_replica_context()
        self._name = context.replica_id.unique_id
        with contextlib.suppress(OSError):  # another host may not have it
            os.chdir(folder)  # where the operator's relative paths start
        if ray.util.get_node_ip_address() == "127.0.0.1":  # type: ignore[no-untyped-call]
            _keep_to_loopback()
        configure_logs(settings)
        prepare_transformers(with_torch=settings.trust_remote_code)
        served, service = await asyncio.to_thread(assemble_at_start, settings, WorkerProcess())

        from server.replicas.loads import LOADS, follow_loads
        from server.replicas.shared_store import STORE, SharedStores
        from server.startup.reloading import ReloadingApp

        self._app = ReloadingApp(served, service, guarded=False)
        # This actor's own namespace is that of whoever first started Serve on the cluster.
        service.responses = SharedStores(ray.get_actor(STORE, context.app_name), settings.response_store_bytes)
        await self._app.start()
        record, node = ray.get_actor(LOADS, context.app_name), ray.get_runtime_context().get_node_id()
        spawn("loads", follow_loads(self._app, record, node), self._app.give_up)
        startup_warnings()  # closes the list
        gc.freeze()
        log.info(
            "replica_ready",
            message=f"Replica {self._name} is ready.",
            replica=self._name,
            pid=os.getpid(),
            worker_pid=served.worker.pid,
            max_model_len=service.max_model_len,
        )

    async def check_health(self) -> None:
        """A worker that has died is the supervisor's to replace. The replica fails only once that has given up."""
        if self._app.failure:
            raise RuntimeError(self._app.failure)

    async def __del__(self) -> None:
        """Ray Serve awaits this, after the requests in flight."""
        if hasattr(self, "_app"):
            await self._app.drain()

    async def stream(self, _affinity: object = None, *, call: Call) -> AsyncIterator[Piece]:
        """Only the router reads the first argument. Cancelling this is a disconnect."""
        scope, grown, left = call.scope, asyncio.Event(), asyncio.Event()
        piece, unread = Piece(self._name), [call.body]

        async def receive() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                piece.status, piece.headers = message["status"], message["headers"]
                piece.route = getattr(scope.get("route"), "path", None)
            piece.body += message.get("body", b"")
            grown.set()

        async def run() -> None:
            try:
                await self._app(scope, receive, send)
            except Exception:
                request_id = log_fields(scope)["request_id"]
                log.exception("request_failed", message="A request met an internal error.", request_id=request_id)
            # The endpoint never learns the counts if its client leaves before the end.
            if "prompt_tokens" in (fields := log_fields(scope)):
                log.info("replica_usage", message=f"{scope['method']} {scope['path']}", replica=self._name, **fields)
            end()

        def end() -> None:
            piece.logged = log_fields(scope)
            grown.set()

        del log_fields(scope)["status"]  # from here on, it is there only if a stream fails
        spawn("request", run(), lambda _: end())
        try:
            while True:
                # What comes while one piece is on its way joins the next, since Ray's cost is by the piece.
                ready, piece = piece, Piece(self._name)
                yield ready
                if ready.logged is not None:
                    return
                await grown.wait()
                grown.clear()
        finally:
            left.set()

    async def whole(self, call: Call) -> Piece:
        pieces = [piece async for piece in self.stream(call=call)]
        reply = next(piece for piece in pieces if piece.status)
        reply.body = b"".join(piece.body for piece in pieces)
        return reply
