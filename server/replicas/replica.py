"""One replica: a registry of one model with its own worker, inside a Ray actor."""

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

from config.logs import configure_logs, startup_warnings
from config.settings import Settings
from server.background import spawn
from server.errors import ApiError
from server.replicas.exchange import Piece, RelayedRequest
from server.replicas.shared_store import STORE, SharedStores
from server.startup.assembly import assemble_at_start
from server.startup.transformers_import import prepare_transformers
from server.worker.process import WorkerProcess

log = structlog.get_logger()


def _keep_to_loopback() -> None:
    """Has the port that Ray Serve opens for calls listen on loopback. It takes every address, and has no setting."""
    module: Any = importlib.import_module("ray.serve._private.replica")
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


def _import_handlers() -> None:
    """Imports the protocols, which the first request would otherwise wait for."""
    importlib.import_module("server.api.app")


class Replica:
    """The actor. It runs the handlers that an endpoint sends it, and reports on its model."""

    async def __init__(self, fields: dict[str, Any], folder: str) -> None:  # type: ignore[misc]
        """Ray Serve awaits this. The worker ends with this process, however that ends, as its socket closes."""
        settings = Settings.from_wire(fields)
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._failure: str | None = None
        with contextlib.suppress(OSError):  # another host may not have it
            os.chdir(folder)  # where the operator's relative paths start
        if ray.util.get_node_ip_address() == "127.0.0.1":  # type: ignore[no-untyped-call]
            _keep_to_loopback()
        configure_logs(settings)
        prepare_transformers(with_torch=settings.trust_remote_code)
        # This actor's own namespace is that of whoever first started Serve on the cluster.
        responses = SharedStores(ray.get_actor(STORE, context.app_name), settings.response_store_bytes)
        loaded = await asyncio.to_thread(assemble_at_start, settings, WorkerProcess(), responses, _import_handlers)

        from server.registry.registry import ModelRegistry  # these would have kept the worker waiting
        from server.replicas.answering import Answerer
        from server.replicas.loads import LOADS, follow_loads

        self._models = ModelRegistry.of_one(loaded)
        await self._models.start()
        record = ray.get_actor(LOADS, context.app_name)
        node = ray.get_runtime_context().get_node_id()
        self._answerer = Answerer(self._models, self._name, node)
        spawn("loads", follow_loads(self._models, record, node), self._give_up)
        startup_warnings()  # closes the list
        gc.freeze()
        log.info(
            "replica_ready",
            message=f"Replica {self._name} is ready.",
            replica=self._name,
            pid=os.getpid(),
            worker_pid=loaded.worker.pid,
            max_model_len=loaded.service.max_model_len,
        )

    async def check_health(self) -> None:
        """Raises once the replica can serve no more. A worker that has died is first the supervisor's to replace."""
        if failure := self._failure or self._answerer.failure:
            raise RuntimeError(failure)

    async def __del__(self) -> None:
        """Ray Serve awaits this, after the requests in flight."""
        if hasattr(self, "_models"):
            await self._models.close()

    async def report(self, method: str, *arguments: object) -> tuple[str, Any]:
        """The replica's name, and what this method of `Models` returns here, or the ApiError that it raises."""
        try:
            return self._name, await getattr(self._models, method)(*arguments)
        except ApiError as error:
            return self._name, error

    async def answer(self, _affinity: object = None, *, request: RelayedRequest) -> AsyncIterator[Piece]:
        """Yields the reply to a request. Only the router reads the first argument. Cancelling this is a disconnect."""
        async with contextlib.aclosing(self._answerer.answer(request)) as pieces:
            async for piece in pieces:
                yield piece

    def _give_up(self, reason: str) -> None:
        self._failure = reason
