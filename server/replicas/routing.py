"""Ray's own prefix-aware router, set up for the texts of `affinity.py`."""

from typing import Any

import ray

# Its public name is in ray.serve.llm, whose import needs pyarrow and more of ray[llm].
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import PrefixCacheAffinityRouter
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_tree import PrefixTreeActor

__all__ = ["TREE", "ConversationRouter", "PrefixTreeActor"]

TREE = "prefixes"  # the actor's name
_REMEMBERED = 20_000  # turns, for each replica


class ConversationRouter(PrefixCacheAffinityRouter):
    def initialize_state(self, **options: Any) -> None:  # type: ignore[override]
        super().initialize_state(
            match_rate_threshold=1e-9,  # any match is of the same conversation; with none, the emptiest replica gets it
            do_eviction=True,
            eviction_threshold_chars=_REMEMBERED,
            eviction_target_chars=_REMEMBERED * 9 // 10,
            tree_actor=ray.get_actor(TREE),  # Ray's default would outlive us, and is never restarted
            **options,
        )
