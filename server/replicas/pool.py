"""The replicas as the models of an endpoint. It makes a single server's checks, and Ray Serve chooses who works."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from msgspec.structs import asdict
from prometheus_client.core import GaugeMetricFamily, Metric
from pydantic import BaseModel
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException

from config.logs import startup_warnings
from config.settings import Settings
from server.api.remedies import explain
from server.api.responses.body import ResponsesBody
from server.background import in_thread, spawn
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.metrics import Account, merged_families
from server.inference.models import Body, Handler, Models
from server.inference.reply import Reply, stopping_when_left
from server.inference.reports import CacheStats, Model, Overview
from server.replicas.affinity import Affinity, affinity_of
from server.replicas.exchange import Handle, RelayedRequest
from server.replicas.failover import Failover
from server.replicas.relay import RelayedReply
from server.replicas.shared_store import SharedStores
from server.worker.link import SHUTTING_DOWN

_PROBE_SECONDS = 2
_ASK_SECONDS = 5  # Prometheus gives a scrape 10 seconds
_WATCH_SECONDS = 2


class CacheStatsOfReplicas(CacheStats, kw_only=True):
    """The caches of all replicas as one, with each replica's own figures."""

    replicas: dict[str, CacheStats]


class ReplicaPool(Models):
    """Passes each request to one replica, and merges what all of them report."""

    def __init__(self, settings: Settings, replicas: Handle, store: Any) -> None:
        """`store` is the actor that keeps the responses."""
        super().__init__(SharedStores(store, settings.response_store_bytes))
        self._replicas = replicas
        self._failover = Failover(replicas.options(stream=True), settings.stall_timeout)
        self._store = store
        self._replies: set[RelayedReply] = set()  # under way
        self._watching: asyncio.Task[None] | None = None
        self._is_draining = False
        self._failure: str | None = None

    @property
    def failure(self) -> str | None:
        return self._failure

    async def start(self) -> None:
        self._watching = spawn("cluster watch", self._watch(), self._fail)

    def drain(self) -> None:
        self._is_draining = True

    async def close(self, hurry: Callable[[], bool]) -> None:
        if self._watching:
            self._watching.cancel()
        for reply in self._replies:
            reply.stop(ApiError(503, SHUTTING_DOWN))

    @contextlib.asynccontextmanager
    async def respond(self, handler: Handler[Body], body: Body, caller: ApiCaller) -> AsyncIterator[Reply]:
        self._refuse_if_draining()
        request = await in_thread(RelayedRequest.of, handler, body, caller)
        affinity = await self._affinity(body, caller.tenant) if handler.generates else None
        reply = RelayedReply(self._failover.pieces(request, affinity, caller), handler, caller)
        self._replies.add(reply)
        try:
            with stopping_when_left(reply, caller):
                await reply.begin()
                yield reply
        finally:
            self._replies.remove(reply)
            await reply.close()

    async def accounts(self, tenant: str) -> dict[str, Account]:
        by_replica = await self._ask("accounts", tenant)
        return {replica: account for replica, by_model in by_replica.items() for account in by_model.values()}

    async def cards(self) -> list[Model]:
        cards: list[Model] = next(iter((await self._ask("cards", one_is_enough=True)).values()))
        return cards

    async def check_health(self) -> None:
        self._refuse_if_draining()
        await self._ask("check_health", seconds=_PROBE_SECONDS, one_is_enough=True)

    async def cache_stats(self, name: str | None) -> CacheStatsOfReplicas:
        replicas = await self._ask("cache_stats", None)
        return CacheStatsOfReplicas(**asdict(CacheStats.merged(list(replicas.values()))), replicas=replicas)

    async def reset_cache(self, name: str | None) -> int:
        self._refuse_if_draining()
        dropped, asked = await self._broadcast("reset_cache", None)
        if not dropped:
            raise _no_replica()
        if len(dropped) < asked:
            raise ApiError(503, f"Only {len(dropped)} of {asked} replicas have reset their cache. Try again.")
        return int(sum(dropped.values()))

    async def metrics(self) -> list[Metric]:
        """Every series has a `replica` label, which keeps each counter rising when a replica goes."""
        scrapes, _ = await self._broadcast("metrics")
        count = GaugeMetricFamily("octavo:replicas", "Replicas that answered this scrape.", len(scrapes))
        return [count, *await asyncio.to_thread(_labelled, scrapes)]

    async def overview(self, name: str | None) -> Overview:
        overview = Overview.merged(await self._ask("overview", None))
        overview.warnings = [*map(explain, startup_warnings()), *overview.warnings]
        return overview

    async def block_map(self, name: str | None) -> bytes:
        return b"".join((await self._ask("block_map", None)).values())

    async def _affinity(self, body: BaseModel, tenant: str) -> Affinity | None:
        store = self.responses.of(tenant)
        find = partial(affinity_of, body, tenant)
        return await (store.consult(find) if isinstance(body, ResponsesBody) else in_thread(find, store))

    async def _ask(
        self, method: str, *arguments: object, seconds: float = _ASK_SECONDS, one_is_enough: bool = False
    ) -> dict[str, Any]:
        """The answers of `_broadcast`, or a 503 if there is none."""
        answers, _ = await self._broadcast(method, *arguments, seconds=seconds, one_is_enough=one_is_enough)
        if not answers:
            raise _no_replica()
        return answers

    async def _broadcast(
        self, method: str, *arguments: object, seconds: float = _ASK_SECONDS, one_is_enough: bool = False
    ) -> tuple[dict[str, Any], int]:
        """Calls a method of `Models` in every replica.

        It returns the good answers that came in time, in the order of their replicas' names, and how many were asked.
        """
        answers: dict[str, Any] = {}
        calls: list[asyncio.Task[tuple[str, Any]]] = []
        with contextlib.suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(seconds):
                # The public `results_async` gives nothing at all if one replica is late.
                results = await self._replicas.broadcast("report", method, *arguments)._fetch_replica_results_async()
                calls = [asyncio.create_task(result.get_async()) for result in results]
                for call in asyncio.as_completed(calls):
                    with contextlib.suppress(RayError, RayServeException):
                        replica, answer = await call
                        if not isinstance(answer, ApiError):
                            answers[replica] = answer
                    if one_is_enough and answers:
                        break
        for task in calls:
            task.cancel()
        return {replica: answers[replica] for replica in sorted(answers)}, len(calls)

    async def _watch(self) -> None:
        """Notices when the replicas are gone, by the store, which dies for good only with Ray or their deployer."""
        while not self._failure:
            try:
                await self._store.ping.remote()
            except ActorDiedError:
                self._fail("The replicas are gone: Ray, or the `octavo ray` that deployed them, has stopped.")
            except RayError:  # it is restarting, or cannot be reached just now
                pass
            await asyncio.sleep(_WATCH_SECONDS)

    def _fail(self, reason: str) -> None:
        self._failure = reason

    def _refuse_if_draining(self) -> None:
        if self._is_draining:
            raise ApiError(503, SHUTTING_DOWN)


def _no_replica() -> ApiError:
    return ApiError(503, "No replica is ready.", code="no_replica")


def _labelled(scrapes: dict[str, list[Metric]]) -> list[Metric]:
    """The series of all the replicas, each labelled with its replica's name."""
    for replica, families in scrapes.items():
        for family in families:
            family.samples = [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
    return merged_families(family for families in scrapes.values() for family in families)
