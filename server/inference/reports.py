"""What the status routes report, as typed values that can be merged across models and across replicas."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, convert, structs

from engine.messages import Stats
from server.inference.metrics import Account, added_up

_PLACEMENT = Meta(description="The stages, each device's memory and the reason, where the model is spread.")
_STATUS = Meta(description="With `--models`: loaded, loading, unloaded or failed.")


class Model(Struct, tag_field="object", tag="model"):
    """An entry of `/v1/models`, under OpenAI's name for it."""

    id: str
    created: int
    max_model_len: int
    owned_by: str = "octavo"
    parent: Annotated[str, Meta(description="An adapter's base.")] | UnsetType = UNSET
    status: Annotated[str, _STATUS] | UnsetType = UNSET


def merged_stats(parts: Sequence[Stats]) -> Stats:
    """The stats of several workers together, or of none. Every field of `Stats` is an amount, so all add up."""
    launches = Counter[str]()
    for part in parts:
        launches.update(part.attention_launches)
    totals = {
        field.name: sum(getattr(part, field.name) for part in parts)
        for field in structs.fields(Stats)
        if field.name != "attention_launches"
    }
    return convert(totals | {"attention_launches": dict(launches)}, Stats)


class CacheStats(Stats, kw_only=True):
    """The plan of a cache, and its state after the latest step."""

    directive: Literal["auto", "bytes", "none"]
    budget_bytes: int | None
    reserve_bytes: int
    block_bytes: int
    block_tokens: int
    state_bytes: Annotated[int, Meta(description="What each sequence holds for recurrent layers, at any length.")]
    blocks: Annotated[int | None, Meta(description="Null when the pool is unbounded.")]
    slab_blocks: int
    placement: Annotated[dict[str, Any], _PLACEMENT] | UnsetType = UNSET

    @staticmethod
    def of(plan: dict[str, Any], stats: Stats) -> "CacheStats":
        """`plan` holds the fields of the `kv_cache_ready` event."""
        return CacheStats(**plan, **structs.asdict(stats))

    @staticmethod
    def merged(parts: Sequence["CacheStats"]) -> "CacheStats":
        """The caches of one model's replicas as one. Amounts add up, and the sizes of things do not."""
        return CacheStats(
            directive=parts[0].directive,
            budget_bytes=_total_bound(part.budget_bytes for part in parts),
            reserve_bytes=sum(part.reserve_bytes for part in parts),
            block_bytes=min(part.block_bytes for part in parts),
            block_tokens=min(part.block_tokens for part in parts),
            state_bytes=min(part.state_bytes for part in parts),
            blocks=_total_bound(part.blocks for part in parts),
            slab_blocks=min(part.slab_blocks for part in parts),
            **structs.asdict(merged_stats(parts)),
        )

    def plan(self) -> dict[str, Any]:
        """The fields that `of` takes as the plan."""
        fields = structs.asdict(self).items()
        return {name: value for name, value in fields if name not in Stats.__struct_fields__ and value is not UNSET}


class MemoryUse(Struct):
    """The memory that a model may use, and the parts that it holds beside its cache."""

    available_bytes: int
    parts: dict[str, int]

    @staticmethod
    def merged(replicas: Sequence["MemoryUse"]) -> "MemoryUse":
        parts = Counter[str]()
        for replica in replicas:
            parts.update(replica.parts)
        return MemoryUse(sum(replica.available_bytes for replica in replicas), dict(parts))


class Overview(Struct, kw_only=True):
    """What the web page shows of one model. It is the page's own, and free to change with it."""

    model: str
    max_model_len: int
    chat: bool
    generates: bool
    images: bool
    choices: list[str]  # the models that the page offers
    healthy: bool
    restarts: int
    memory: MemoryUse | None  # this and `cache` are None for a model whose files cannot be read
    cache: dict[str, Any] | None  # the fields of the `kv_cache_ready` event
    stats: Stats
    totals: Account
    warnings: list[dict[str, Any]]
    # With --models:
    statuses: dict[str, str] | UnsetType = UNSET  # of each choice
    state: str | UnsetType = UNSET
    failure: str | UnsetType = UNSET
    # On Ray: those that answered. The page computes no rate across a change in them.
    replicas: list[str] | UnsetType = UNSET

    @staticmethod
    def merged(replicas: dict[str, "Overview"]) -> "Overview":
        """The overviews of one model's replicas, by their names, as one."""
        parts = list(replicas.values())
        cache = CacheStats.merged([CacheStats.of(part.cache, part.stats) for part in parts if part.cache])
        warnings: list[dict[str, Any]] = []
        for part in parts:
            warnings += [warning for warning in part.warnings if warning not in warnings]
        return structs.replace(
            parts[0],
            max_model_len=min(part.max_model_len for part in parts),
            images=any(part.images for part in parts),
            healthy=any(part.healthy for part in parts),
            restarts=sum(part.restarts for part in parts),
            memory=MemoryUse.merged([part.memory for part in parts if part.memory]),
            cache=cache.plan(),
            stats=merged_stats([part.stats for part in parts]),
            totals=added_up(part.totals for part in parts),
            warnings=warnings,
            replicas=list(replicas),
        )


def _total_bound(bounds: Iterable[int | None]) -> int | None:
    """The sum of some bounds. It is None, which means unbounded, if any of them is."""
    total = 0
    for bound in bounds:
        if bound is None:
            return None
        total += bound
    return total
