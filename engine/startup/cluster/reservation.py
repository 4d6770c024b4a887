"""Reserves each stage's share of the cluster in a placement group, and starts the later stages' actors in it."""

import os
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from config.errors import StartupError
from config.settings import Settings
from engine.messages import Node
from engine.startup.cluster import RAY_VARIABLES
from engine.startup.cluster.actor import CONCURRENCY_GROUPS, StageActor, gpu_number, visible_gpu
from engine.startup.cluster.connection import connect, free_resources
from engine.startup.cluster.link import RayLink
from engine.startup.cluster.node import describe_node, octavo_version
from engine.startup.cluster.shares import NoRoomError, Resources, first_shares, later_shares

_FIRST_WAIT_SECONDS = 5  # for room, which a server that has just ended may still hold
_RESERVING_SECONDS = 5  # after which another has taken the room, or the node is out of reach
_RETRY_SECONDS = 0.5
_IMPORT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """The stages' nodes as they are now, and a link to each later stage's actor, which has loaded nothing yet."""

    nodes: tuple[Node, ...]
    links: list[RayLink]
    pids: list[int]  # of each stage's process, on its node
    group: PlacementGroup

    def release(self) -> None:
        """Ends the actors and frees the shares, ahead of this process's end."""
        remove_placement_group(self.group)


def reserve(settings: Settings, first_nodes: tuple[Node, ...] = ()) -> Reservation:
    """Connects and reserves, for as long as this process lives. A successor names the first worker's nodes."""
    assert settings.ray_address
    connect(settings.ray_address)
    shares, group = _wait_for_room(settings, first_nodes)

    def options(stage: int) -> dict[str, Any]:
        bundle = stage - 1 if settings.first_stage_is_reserved else stage
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        return {"num_cpus": shares[stage].cores, "num_gpus": shares[stage].gpus, "scheduling_strategy": strategy}

    class_options: dict[str, Any] = {
        "concurrency_groups": CONCURRENCY_GROUPS,
        "allow_out_of_order_execution": False,
        "runtime_env": {"env_vars": RAY_VARIABLES},
    }
    remote_class = ray.remote(**class_options)(StageActor)
    links = []
    for stage in range(1, len(shares)):
        actor = remote_class.options(**options(stage)).remote()
        links.append(RayLink(actor, shares[stage].name, stage, settings.stall_timeout))
    if shares[0].gpus and not settings.first_stage_is_reserved:
        # Only a process in the bundle is told which GPU that has. This one has not opened CUDA yet.
        os.environ["CUDA_VISIBLE_DEVICES"] = ray.get(ray.remote(visible_gpu).options(**options(0)).remote())

    nodes = [describe_node(settings, shares[0], gpu_number(0))]
    pids = [os.getpid()]
    version = octavo_version()
    for stage, link in enumerate(links, start=1):
        if (theirs := link.wait_for(link.actor.version.remote(), _IMPORT_SECONDS)) != version:
            raise StartupError(
                f"Stage {stage}, {link.where}, has Octavo {theirs}, and this machine has {version}. Install the same "
                "on each node."
            )
        described = link.actor.describe.remote(settings.to_wire(), shares[stage], stage)
        node, pid = link.wait_for(described, _IMPORT_SECONDS)
        nodes.append(node)
        pids.append(pid)
    return Reservation(nodes=tuple(nodes), links=links, pids=pids, group=group)


def _wait_for_room(settings: Settings, first_nodes: tuple[Node, ...]) -> tuple[list[Resources], PlacementGroup]:
    """A successor waits for as long as a request may, and a first worker only briefly."""
    deadline = time.monotonic() + (settings.stall_timeout if first_nodes else _FIRST_WAIT_SECONDS)
    while True:
        own, others = free_resources(settings)
        try:
            if first_nodes:
                shares = later_shares(settings, first_nodes, own, others)
            else:
                shares = first_shares(settings, own, others)
            return shares, _reserve_group(shares[1:] if settings.first_stage_is_reserved else shares)
        except NoRoomError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def _reserve_group(shares: list[Resources]) -> PlacementGroup:
    """Reserves all of the shares, or none."""
    bundles = [{"CPU": share.cores, "GPU": share.gpus, "memory": share.memory} for share in shares]
    group: PlacementGroup = placement_group(
        [{resource: float(amount) for resource, amount in bundle.items() if amount} for bundle in bundles],
        bundle_label_selector=[{"ray.io/node-id": share.node_id} for share in shares],
    )
    if not group.wait(_RESERVING_SECONDS):
        remove_placement_group(group)
        names = ", ".join(dict.fromkeys(share.name for share in shares))
        raise NoRoomError(f"Ray has not reserved room on {names}: other work has taken it, or a node is out of reach.")
    return group
