"""Builds a model whose first stage runs in the worker, and whose later ones are Ray actors."""

import structlog

from config.settings import Settings
from engine.kernels.gpu import NoGpu
from engine.messages import GeneratorModel, Machine, Node
from engine.models.encoder_spec import EncoderSpec
from engine.startup.cluster.node import build_on_node
from engine.startup.cluster.reservation import Reservation, reserve
from engine.startup.cluster.shares import check_successors
from engine.startup.cluster.stage_files import sources_of
from engine.startup.components import DeviceParts
from engine.startup.device_choice import choose_plan
from engine.startup.placement import check_stages
from engine.startup.planning import MemoryPlan
from engine.startup.stages import LoadingStages

log = structlog.get_logger()


def build_on_cluster(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], first_machine: Machine | None
) -> DeviceParts:
    """Reserves the nodes, plans by their figures, and loads every stage. A successor keeps to the first one's plan."""
    check_stages(settings, generator.spec)
    reserved = reserve(settings, first_machine.nodes if first_machine else ())
    machine = first_machine or Machine.of_nodes(reserved.nodes)
    draft = generator.draft.spec if generator.draft else None
    found = NoGpu("those of the nodes count", present=False)
    plan = choose_plan(settings, found, machine, generator.spec, draft, encoders)
    if first_machine:
        check_successors(plan, first_machine.nodes, reserved.nodes)
    else:
        _warn_of_unlike_nodes(plan, reserved.nodes)
    _log_stages(plan, reserved)

    links = reserved.links
    next_actors = [link.actor for link in links[1:]] + [None]
    for link, next_actor, placed in zip(links, next_actors, plan.placement.stages[1:], strict=True):
        link.actor.prepare.remote(sources_of(settings, generator, placed.layers), next_actor)
        link.follow_log()
    later = LoadingStages(settings, generator, machine, plan, links)
    first = build_on_node(settings, generator, encoders, machine, plan, stage=0)
    executor = later.join(first.stage)
    for link in links:
        link.finish_starting()
    return DeviceParts(machine=machine, plan=plan, executor=executor, models=first.models, backends=[executor.backend])


def _warn_of_unlike_nodes(plan: MemoryPlan, nodes: tuple[Node, ...]) -> None:
    on_cpus = [node for node, placed in zip(nodes, plan.placement.stages, strict=True) if placed.device == "cpu"]
    if len({node.kernels for node in on_cpus}) > 1:
        each = ", ".join(f"{node.name} has {node.kernels}" for node in on_cpus)
        message = (
            f"The stages' nodes compute differently: {each}. Replies still do not depend on the load, but their last "
            "digits can differ from one machine's. --kernels names one instruction set for all."
        )
        log.warning("nodes_differ", message=message, kernels=[node.kernels for node in on_cpus])


def _log_stages(plan: MemoryPlan, reserved: Reservation) -> None:
    for stage, (placed, node, pid) in enumerate(zip(plan.placement.stages, reserved.nodes, reserved.pids, strict=True)):
        message = f"Stage {stage}, with layers {placed.first} to {placed.end - 1}, is process {pid} on {node.name}."
        log.info("stage_placed", message=message, stage=stage, node=node.name, pid=pid, kernels=node.kernels)
