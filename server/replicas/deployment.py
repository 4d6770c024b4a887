"""Describes the replicas to Ray Serve, which places, scales, checks and replaces them."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from config.errors import SettingError, StartupError
from config.replicas import RayConfig, Share
from config.settings import Settings
from server.replicas.cluster import connected, divided
from server.replicas.exchange import Handle
from server.replicas.loads import LOADS, LoadRecord
from server.replicas.replica import Replica
from server.replicas.routing import TREE, ConversationRouter, ConversationTree
from server.replicas.shared_store import STORE, StoreKeeper
from server.startup.model_set import read_models

_SPARE_REQUESTS = 64  # Ray's limit stays above the replica's own, which answers 429 and lets probes through
_SCALE_DOWN_SECONDS = 1800  # at most: Ray stops a replica as soon as it is idle
_REMOVAL_SECONDS = 5  # enough for idle replicas


@contextlib.contextmanager
def deployed(settings: Settings, config: RayConfig) -> Iterator[tuple[Handle, Any]]:
    """Deploys the replicas and the response store for this context, and yields them once `min_replicas` are ready."""
    autoscaling = _autoscaling(config)
    if not config.address:  # one download with a progress bar, and a refusal before Ray starts
        read_models(settings, serving=True).fetch()
    with divided(settings, config) as share:
        try:
            store = _actor(StoreKeeper, STORE, settings.response_store_bytes)
            tree = _actor(ConversationTree, TREE)
            loads = _actor(LoadRecord, LOADS)
        except ValueError:
            message = f"This cluster already serves {config.name!r}. Add --join, or give the config file another name."
            raise StartupError(message) from None
        # Ray's own proxy would take in whole bodies before any key or limit had been checked.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        try:
            with _routing(_run(settings, config, autoscaling, share)) as replicas:
                yield replicas, store
        finally:
            if config.address:
                _remove(config.name, max(settings.shutdown_timeout, _REMOVAL_SECONDS))
            del tree, loads  # each lives as long as its handle


@contextlib.contextmanager
def joined(_settings: Settings, config: RayConfig) -> Iterator[tuple[Handle, Any]]:
    """Yields the replicas and the response store that another `octavo ray` has deployed."""
    with connected(config):
        try:
            replicas = serve.get_app_handle(config.name)
            store = ray.get_actor(STORE)
        except (RayServeException, ValueError):
            message = f"This cluster does not serve {config.name!r}. Start it first, without --join."
            raise StartupError(message) from None
        with _routing(replicas):
            yield replicas, store


@contextlib.contextmanager
def _routing(replicas: Handle) -> Iterator[Handle]:
    """Stops the handle's router at the end. Its thread would otherwise go on calling a Ray that has been shut down."""
    try:
        yield replicas
    finally:
        replicas.shutdown()


def _remove(name: str, seconds: float) -> None:
    """Deletes the application from the cluster, and waits so long for it to go.

    Endpoints that joined may still have requests. They cancel those once this process, and so the store, is gone.
    """
    serve.delete(name, _blocking=False)
    deadline = time.monotonic() + seconds
    while name in serve.status().applications and time.monotonic() < deadline:
        time.sleep(0.1)


def _autoscaling(config: RayConfig) -> AutoscalingConfig:
    """Ray Serve's own form of the config's scaling. Raises SettingError for what Ray would refuse."""
    fields = config.autoscaling_config.model_dump()
    if unknown := fields.keys() - AutoscalingConfig.model_fields.keys():
        raise SettingError(f"Invalid autoscaling_config: Ray Serve has no field {min(unknown)!r}.")
    try:
        return AutoscalingConfig(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(["autoscaling_config", *map(str, problem["loc"])])
        raise SettingError(f"Invalid {place}: {problem['msg']}.") from None


def _actor(kind: Any, name: str, *arguments: Any) -> Any:
    """Starts a named actor on this node, so that losing another cannot take it. If it dies, it comes back empty."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": here}
    return ray.remote(kind).options(name=name, **options).remote(*arguments)


def _within(share: Share, settings: Settings) -> Settings:
    """The settings of a replica with this share.

    Ray Serve reserves its first part. The replica's worker reserves any others, and they go with that worker.
    """
    part = share.part
    settings = settings.model_copy(update={"threads": part.cores})
    if not part.gpus and settings.memory_limit != part.memory:
        settings = settings.within_memory({"replica_share": part.memory})
    if share.parts == 1:
        return settings
    address = ray.get_runtime_context().gcs_address
    return settings.model_copy(update={"ray_address": address}).with_first_stage_reserved()


def _run(settings: Settings, config: RayConfig, autoscaling: AutoscalingConfig, share: Share) -> Handle:
    """Starts the replicas, each with this share, and waits until they are ready."""
    options = {"imbalanced_threshold": config.imbalanced_threshold}
    routing: dict[str, Any] = {"request_router_class": ConversationRouter, "request_router_kwargs": options}
    deployment = serve.deployment(
        Replica,
        autoscaling_config=autoscaling,
        ray_actor_options={"num_cpus": share.part.cores, "memory": share.part.memory, "num_gpus": share.part.gpus},
        request_router_config=RequestRouterConfig(**routing),
        max_ongoing_requests=settings.max_num_seqs + settings.max_waiting_requests + _SPARE_REQUESTS,
        max_queued_requests=settings.max_waiting_requests,
        max_constructor_retry_count=1,  # only until one has started; a replacement is tried for ever
        health_check_period_s=2,
        health_check_timeout_s=10,  # three in a row
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=max(settings.shutdown_timeout, _SCALE_DOWN_SECONDS),
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    fields = _within(share, settings).to_wire()
    fields["api_key"] = ()  # keys stay out of Ray, and the endpoint checks them
    try:
        # Without a route, no proxy that the cluster may have leads past the key check.
        return serve.run(deployment.bind(fields, os.getcwd()), name=config.name, route_prefix=None)
    except RuntimeError as error:
        status = serve.status().applications.get(config.name)
        reports = [each.message for each in status.deployments.values()] if status else []
        causes = re.findall(r"StartupError: (.*)", "\n".join(reports))
        raise StartupError(causes[-1] if causes else f"The replicas did not start. {error}") from error
