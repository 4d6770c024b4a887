"""Ray's own prefix-aware router, set up for the texts of `affinity.py`."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import ray

# Its public name is in ray.serve.llm, whose import needs pyarrow and more of ray[llm].
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import PrefixCacheAffinityRouter
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_tree import PrefixTree
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from server.replicas.spreading import Spreader

TREE = "prefixes"  # the actor's name
_REMEMBERED = 20_000  # turns, for each replica
_EVICTION_SECONDS = 10
_TRIES = 4  # Ray waits 0.1 seconds for a replica to answer its probe, and twice as long in each further try


class ConversationTree(PrefixTree):
    """The actor that remembers which replica has had which conversation.

    Ray's router sets its tree up only once, so this one sets itself up, and works after a restart.
    """

    def __init__(self) -> None:
        super().__init__()
        self.start_eviction_loop(_REMEMBERED, _REMEMBERED * 9 // 10, _EVICTION_SECONDS)

    def prefix_match(self, text: str, available_tenants: list[str] | None = None) -> tuple[str, list[str] | None]:
        """Finds the replicas that have had the longest start of this text. Ray calls replicas tenants here."""
        unknown = [each for each in available_tenants or () if each not in self.tenant_to_char_count]
        self.add_tenants(unknown, time.time())
        return super().prefix_match(text, available_tenants)

    def get_smallest_tenants(self, available_tenants: list[str] | None = None) -> list[str] | None:
        """The replicas for a new conversation: all. The one with the fewest turns would get a whole burst."""
        return available_tenants


class ConversationRouter(PrefixCacheAffinityRouter):
    """Sends a turn where its conversation has been, unless that replica is much busier than another, or frozen.

    A new conversation goes to the least busy replica.
    """

    def initialize_state(self, **options: Any) -> None:  # type: ignore[override]
        self._spreader = Spreader[ReplicaID]()
        super().initialize_state(
            match_rate_threshold=1e-9,  # any match is of the same conversation
            tree_actor=ray.get_actor(TREE, self._deployment_id.app_name),  # Ray's would outlive us, and never restart
            **options,
        )

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """The replicas to try in order: the least busy of Ray's choices a few times, and then all.

        Ray would wait for a frozen choice for ever. One that is only busy gets further and longer tries.
        """
        chosen = await super().choose_replicas(candidate_replicas, pending_request)
        if chosen and pending_request and pending_request.args:
            by_id = {replica.replica_id: replica for replica in chosen[0]}
            loads = {replica_id: self._last_load(replica_id) for replica_id in by_id}
            chosen = [[by_id[self._spreader.choose(pending_request.metadata.internal_request_id, loads)]]]
        return [*chosen * _TRIES, candidate_replicas]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._spreader.sent(pending_request.metadata.internal_request_id)
        self._spreader.keep_only(set(self.curr_replicas))
        super().on_request_routed(pending_request, replica_id, result)

    def _last_load(self, replica_id: ReplicaID) -> int:
        """The latest count of a replica's requests, however old: one that is slow to answer a probe may be idle."""
        load = self._replica_queue_len_cache._cache.get(replica_id)
        return load.queue_len if load else 0

    def on_send_request(self, replica_id: ReplicaID) -> None:
        self._adjust_load(replica_id, 1)

    def decrement_queue_len_cache(self, replica_id: ReplicaID) -> None:
        self._adjust_load(replica_id, -1)

    def _adjust_load(self, replica_id: ReplicaID, change: int) -> None:
        """Changes the cached count of a replica's requests, and keeps that figure's age.

        Ray would renew it with every health probe, and take an expired one for 0.
        """
        loads = self._replica_queue_len_cache._cache
        if load := loads.get(replica_id):
            loads[replica_id] = replace(load, queue_len=max(0, load.queue_len + change))

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        try:
            return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        except asyncio.CancelledError:  # Ray would keep the request, with its body, until a replica is up
            for queue in self._pending_requests_to_fulfill, self._pending_requests_to_route:
                waiting = [each for each in queue if not each.future.done()]
                queue.clear()
                queue.extend(waiting)
            raise
