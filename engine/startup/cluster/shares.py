"""Decides what each stage reserves of a cluster's nodes. Needs neither Ray nor torch.

A stage takes one GPU, or else a node's CPU. The first stage runs in the worker, and so on the worker's node.
"""

from collections.abc import Sequence
from typing import NamedTuple

from config.errors import StartupError
from config.settings import Settings
from config.sizes import format_size
from engine.messages import Node
from engine.startup.placement import stages_asked
from engine.startup.planning import MemoryPlan

_MOST_NAMED = 8  # nodes in one message


class Resources(NamedTuple):
    """Some of one node's resources, as Ray counts them: those that are free, or one stage's share."""

    node_id: str
    name: str
    cores: int
    gpus: int = 0
    memory: int = 0


class NoRoomError(StartupError):
    """The cluster has no room for the stages just now."""


def first_shares(settings: Settings, own: Resources, others: Sequence[Resources]) -> list[Resources]:
    """Each stage's share of what is free. GPUs come first, on as few nodes as can be, and then the most cores."""
    count = settings.stage_count or 1
    shares = _shares_of(settings, own, count)
    if not shares:
        raise NoRoomError(
            f"The first stage runs on this machine, and needs {_needs(settings)}, but {_describe([own])}. Serve from a "
            "node that has as much free."
        )
    on_cpus: list[Resources] = []
    on_gpus: list[Resources] = []
    for free in sorted(others, key=lambda free: (_usable_gpus(settings, free), free.cores), reverse=True):
        missing = count - len(shares) - len(on_cpus) - len(on_gpus)
        (on_gpus if _usable_gpus(settings, free) else on_cpus).extend(_shares_of(settings, free, missing))
    shares += on_cpus + on_gpus  # the last stage has the output matrix
    if len(shares) < count:
        fewer = f"ask for {len(shares)} stages, " if len(shares) > 1 else ""
        raise NoRoomError(
            f"{stages_asked(settings)}, and each stage needs {_needs(settings)}, but the Ray cluster has room for "
            f"{len(shares)}: {_describe([own, *others])}. Add nodes with `ray start --address`, {fewer}or leave "
            "--ray-address out to run the stages on this machine."
        )
    return shares


def later_shares(
    settings: Settings, nodes: Sequence[Node], own: Resources, others: Sequence[Resources]
) -> list[Resources]:
    """Shares like those of the first worker's `nodes`. A stage goes back to the node that it had, if that has room."""
    left = [own, *others]
    shares: dict[int, Resources] = {}

    def take(stage: int, candidates: list[int]) -> None:
        node = nodes[stage]
        gpus = 1 if node.gpu else 0
        for place in candidates:
            free = left[place]
            if stage not in shares and free.cores >= node.threads and free.gpus >= gpus:
                shares[stage] = _share(settings, free, node.threads, gpus)
                cores = free.cores - node.threads if gpus else 0  # a stage on the CPU has its node to itself
                left[place] = free._replace(cores=cores, gpus=free.gpus - gpus)

    take(0, [0])
    for stage in range(1, len(nodes)):
        take(stage, [place for place, free in enumerate(left) if free.name == nodes[stage].name])
    for stage in range(1, len(nodes)):
        take(stage, list(range(len(left))))
    for stage, node in enumerate(nodes):
        if stage not in shares:
            needs = f"a GPU and {_cores(node.threads)}" if node.gpu else f"a node with {_cores(node.threads)}"
            raise NoRoomError(
                f"The Ray cluster has no room for stage {stage}, which first ran on {node.name} and needs {needs}: "
                f"{_describe([own, *others])}."
            )
    return [shares[stage] for stage in range(len(nodes))]


def check_successors(plan: MemoryPlan, first_nodes: tuple[Node, ...], nodes: tuple[Node, ...]) -> None:
    """Refuses a node that would compute other bits than the one it stands in for, or that the plan does not fit."""
    for stage, (first, node) in enumerate(zip(first_nodes, nodes, strict=True)):
        subject = f"Stage {stage} first ran on {first.name}"
        if node.kernels != first.kernels:
            raise StartupError(
                f"{subject}, on {first.kernels}, and {node.name} has {node.kernels}, which could change the text of "
                "the requests under way."
            )
        device = plan.device_of(stage)
        planned = device.least_bytes + (plan.blocks or 0) * device.block_bytes
        free = _free_bytes(node, on_gpu=device.gpu is not None)
        if node.name != first.name and free < min(planned, _free_bytes(first, on_gpu=device.gpu is not None)):
            raise StartupError(
                f"{subject}, where it planned with {format_size(planned)}, and {node.name} has only "
                f"{format_size(free)} free."
            )


def _free_bytes(node: Node, on_gpu: bool) -> int:
    return node.gpu.free_bytes if on_gpu and node.gpu else node.memory.least


def _shares_of(settings: Settings, free: Resources, most: int) -> list[Resources]:
    """The shares of up to `most` stages on one node. `threads` is their total, but in a replica each one's."""
    cores = settings.threads or free.cores
    if most < 1 or not 0 < cores <= free.cores:
        return []
    gpus = _usable_gpus(settings, free)
    if not gpus:
        return [] if settings.device == "cuda" else [_share(settings, free, cores, gpus=0)]
    if settings.first_stage_is_reserved:
        return [_share(settings, free, cores, gpus=1)] * min(gpus, free.cores // cores, most)
    stages = min(gpus, cores, most)
    each = cores // stages if settings.threads else max(1, cores // gpus)
    return [_share(settings, free, each, gpus=1)] * stages


def _share(settings: Settings, free: Resources, cores: int, gpus: int) -> Resources:
    """With a GPU, `memory-limit` is about that, so none of the host's memory is reserved."""
    memory = 0 if gpus else min(settings.memory_limit or 0, free.memory)
    return free._replace(cores=cores, gpus=gpus, memory=memory)


def _usable_gpus(settings: Settings, free: Resources) -> int:
    return 0 if settings.device == "cpu" else free.gpus


def _needs(settings: Settings) -> str:
    cores = _cores(settings.threads or 1)
    if settings.threads:
        cores += f" (threads is {settings.threads})"
    if settings.device == "cuda":
        return f"a GPU (device is cuda), on a node with {cores}"
    if settings.device == "cpu":
        return f"a node of its own with {cores}"
    return f"a GPU or a node of its own, with {cores}"


def _describe(nodes: Sequence[Resources]) -> str:
    """What the nodes have free, as a clause."""
    clauses = []
    for free in nodes[:_MOST_NAMED]:
        gpus = {0: "no GPU", 1: "1 GPU"}.get(free.gpus, f"{free.gpus} GPUs")
        clauses.append(f"{free.name} has {_cores(free.cores)} and {gpus} free")
    if len(nodes) > _MOST_NAMED:
        clauses.append(f"there are {len(nodes) - _MOST_NAMED} more nodes")
    return ", ".join(clauses)


def _cores(count: int) -> str:
    return "1 core" if count == 1 else f"{count} cores"
