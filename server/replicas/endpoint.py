"""The one address before the replicas. It makes a single server's checks, and Ray Serve chooses who does the work."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from config.logs import startup_warnings
from config.settings import Settings
from server.api.remedies import explain
from server.api.status import Health
from server.background import in_thread, spawn
from server.errors import ApiError
from server.http.body import SMALL_BYTES, receive_body
from server.http.error_reply import error_reply
from server.http.guards import guard
from server.http.metrics_reply import metrics_reply
from server.http.reply import JsonResponse
from server.http.scope import tenant_of
from server.http.served_app import HostedApp
from server.inference.metrics import reply_counter
from server.replicas.affinity import BODIES, Affinity, affinity_of
from server.replicas.exchange import Call, Handle, Piece
from server.replicas.relay import Relay, note_route
from server.replicas.shared_store import SharedStores
from server.replicas.totals import LabelledMetrics, add_up
from server.worker.link import SHUTTING_DOWN

_OF_ALL = {
    *(("GET", path) for path in ("/metrics", "/v1/usage", "/v1/cache/stats", "/v1/overview", "/v1/overview/blocks")),
    *((method, "/health") for method in ("GET", "HEAD")),
    ("POST", "/v1/cache/reset"),
}
_PROBE_SECONDS, _ASK_SECONDS, _WATCH_SECONDS = 2, 5, 2  # Prometheus gives a scrape 10 seconds


class Endpoint(HostedApp):
    def __init__(self, settings: Settings, replicas: Handle, store: Any) -> None:
        self._replies = replies = reply_counter(CollectorRegistry())
        super().__init__(guard(self._answer, settings, lambda *labels: replies.labels(*labels).inc()), settings)
        self._replicas, self._streams = replicas, replicas.options(stream=True)
        self._store, self._stores = store, SharedStores(store, settings.response_store_bytes)
        self._relays: set[Relay] = set()
        self._draining = False
        self._failure: str | None = None
        self._large_bodies = ThreadPoolExecutor(1, "affinity")  # parsing one takes many times its size

    @property
    def failure(self) -> str | None:
        return self._failure

    async def start(self) -> None:
        self._watching = spawn("cluster watch", self._watch(), self._fail)

    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        self._draining = True
        try:
            await self._let_work_finish(hurry)
        finally:
            self._watching.cancel()
            for relay in self._relays:
                relay.stop(ApiError(503, SHUTTING_DOWN))

    def _fail(self, reason: str) -> None:
        self._failure = reason

    async def _watch(self) -> None:
        """The store dies for good only with Ray, or with the command that deployed the replicas."""
        while not self._failure:
            try:
                await self._store.ping.remote()
            except ActorDiedError:
                self._fail("The replicas are gone: Ray, or the `octavo ray` that deployed them, has stopped.")
            except RayError:  # it is restarting, or cannot be reached just now
                pass
            await asyncio.sleep(_WATCH_SECONDS)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, method, path = Request(scope, receive), scope["method"], scope["path"]
        try:
            if path == "/health/live" and method in ("GET", "HEAD"):
                note_route(scope, path)
                response: Response = JsonResponse(Health())
            elif self._draining and (method == "POST" or path == "/health"):
                raise ApiError(503, SHUTTING_DOWN)
            elif (method, path) in _OF_ALL:
                note_route(scope, path)
                response = await self._of_all(request)
            else:
                await self._relay(request, send)
                return
        except ApiError as error:
            response = error_reply(scope, error)
        await response(scope, receive, send)

    async def _relay(self, request: Request, send: Send) -> None:
        scope, data = request.scope, bytearray()
        try:
            if request.method == "POST":
                note_route(scope, scope["path"] if scope["path"] in BODIES else None)
                await receive_body(request, data, self.settings)
            call = Call.of(scope, bytes(data))
        finally:
            data.clear()  # an error's traceback may keep this frame until the next collection
        self._relays.add(relay := Relay(self._streams, scope, send, self.settings.stall_timeout))
        try:
            await relay.run(call, await self._affinity(request, call.body), request.receive)
        finally:
            self._relays.discard(relay)

    async def _affinity(self, request: Request, body: bytes) -> Affinity | None:
        path, tenant = request.scope["path"], tenant_of(request)
        if path not in BODIES:
            return None
        store, find = self._stores.of(tenant), partial(affinity_of, path, body, tenant, self.settings.max_json_depth)
        if len(body) >= SMALL_BYTES:
            return await asyncio.get_running_loop().run_in_executor(self._large_bodies, find, store)
        return await (store.consult(find) if path == "/v1/responses" else in_thread(find, store))

    async def _of_all(self, request: Request) -> Response:
        path, call = request.scope["path"], Call.of(request.scope)
        call.scope["headers"] = []  # so that every scrape comes as plain text
        answers, asked = await self._ask_all(call, probe=path == "/health")
        if path == "/metrics":
            return await asyncio.to_thread(self._metrics, answers, request)
        if not answers:
            raise ApiError(503, "No replica is ready.", code="no_replica")
        if path == "/v1/cache/reset" and len(answers) < asked:
            raise ApiError(503, f"Only {len(answers)} of {asked} replicas have reset their cache. Try again.")
        values = {replica: msgspec.json.decode(answers[replica]) for replica in sorted(answers)}
        total = add_up(list(values.values()))
        if path == "/v1/cache/stats":
            total["replicas"] = values
        if path == "/v1/overview":
            total["warnings"] = [*map(explain, startup_warnings()), *total["warnings"]]
            total["replicas"] = list(values)  # the page computes no rate across a change in who answered
        return JsonResponse(total)

    async def _ask_all(self, call: Call, probe: bool) -> tuple[dict[str, bytes], int]:
        """The good answers that came in time, by replica, and how many were asked. A probe needs only one."""
        answers: dict[str, bytes] = {}
        replies: list[asyncio.Task[Piece]] = []
        with contextlib.suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(_PROBE_SECONDS if probe else _ASK_SECONDS):
                # The public `results_async` gives nothing at all if one replica is late.
                results = await self._replicas.broadcast("whole", call)._fetch_replica_results_async()
                replies = [asyncio.create_task(result.get_async()) for result in results]
                for reply in asyncio.as_completed(replies):
                    with contextlib.suppress(RayError, RayServeException):
                        if (piece := await reply).status == 200:
                            answers[piece.replica] = piece.body
                    if probe and answers:
                        break
        for task in replies:
            task.cancel()
        return answers, len(replies)

    def _metrics(self, scrapes: dict[str, bytes], request: Request) -> Response:
        count = GaugeMetricFamily("octavo:replicas", "Replicas that answered this scrape.", len(scrapes))
        texts = {replica: body.decode() for replica, body in scrapes.items()}
        return metrics_reply(request, LabelledMetrics(texts, [count, *self._replies.collect()]), self.settings)
