"""Starts a Ray of our own or connects to one, and works out what each replica may take of it."""

import contextlib
import io
import logging
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import structlog
from ray._raylet import setproctitle  # type: ignore[attr-defined]

from config.errors import StartupError
from config.machine import default_threads, free_memory
from config.replicas import RayConfig, Resources, Share, check_gpus, check_memory, divide
from config.settings import Settings
from config.sizes import format_size

log = structlog.get_logger()

_OBJECT_STORE_BYTES = 512 << 20  # large bodies pass through it
_RAY_BYTES = (1 << 30) + _OBJECT_STORE_BYTES  # with Ray's own processes and the endpoint


@contextlib.contextmanager
def connected(config: RayConfig, **options: Any) -> Iterator[None]:
    """Connects to the config's cluster, or else starts a Ray of our own with these options, for this context."""
    setproctitle("octavo ray")  # Ray publishes its driver's command line, which may hold a key
    # Ray prints replicas' lines from a thread. Under PYTHONUNBUFFERED, ours could land between one and its newline.
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    try:
        # Ray puts this folder first in its workers' imports, and the operator's may hold a config.py.
        with contextlib.chdir(Path(__file__).parents[2]):
            ray.init(config.address or "local", namespace=config.name, logging_level=logging.WARNING, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        action = f"connect to Ray at {config.address}" if config.address else "start Ray"
        raise StartupError(f"Cannot {action}: {error}") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in its own
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def divided(settings: Settings, config: RayConfig) -> Iterator[Share]:
    """Connects, and gives one replica's share. It is fixed at the start, so it allows for the most replicas."""
    most = config.autoscaling_config.max_replicas
    stages = settings.stage_count or 1
    if config.address:
        with connected(config):
            hosts = _hosts()
            share = divide(hosts, most, settings)
            _announce(share, stages, most, hosts, "The others wait until it has more nodes.")
            yield share
        return
    host = Resources(default_threads(), max(0, free_memory() - _RAY_BYTES))
    own = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES, "_memory": host.memory}
    if settings.device == "cuda":
        with connected(config, num_cpus=max(host.cores, most * (settings.threads or stages)), **own):
            host = replace(host, gpus=_hosts()[0].gpus)  # Ray counts them
            check_gpus(host, most, stages)
            share = divide([host], most, settings)
            _announce(share, stages, most, [host], "They will compete for its cores.")
            yield share
        return
    share = divide([host], most, settings)
    check_memory(host, most, share.total)
    _announce(share, stages, most, [host], "They will compete for its cores.")
    with connected(config, num_cpus=most * share.total.cores, num_gpus=0, **own):
        yield share


def _hosts() -> list[Resources]:
    """What each living node of the cluster offers, if it offers any cores."""
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return [
        Resources(cores=int(offer["CPU"]), memory=int(offer.get("memory", 0)), gpus=int(offer.get("GPU", 0)))
        for offer in offers
        if offer.get("CPU")
    ]


def _announce(share: Share, stages: int, most: int, hosts: list[Resources], otherwise: str) -> None:
    """Logs each replica's share, and warns if the hosts cannot hold `most` replicas. `otherwise` says what then."""
    total = share.total
    threads = f"{total.cores} threads" if total.cores > 1 else f"{total.cores} thread"
    memory = {0: format_size(total.memory), 1: "a GPU"}.get(total.gpus, f"{total.gpus} GPUs")
    message = f"Each of up to {most} replicas gets {threads} and {memory}"
    if share.parts > 1:
        message += f", in equal parts for its {stages} stages across nodes"
    elif stages > 1:
        message += f", for its {stages} stages on one node"
    log.info(
        "replica_share",
        message=f"{message}.",
        replicas=most,
        threads=total.cores,
        memory_limit=total.memory,
        gpus=total.gpus,
        stages=stages,
        across_nodes=share.parts > 1,
    )
    room = share.room_in(hosts)
    if room < most:
        message = f"The cluster has room for {room} of the {most} replicas. {otherwise}"
        log.warning("replicas_exceed_cluster", message=message, replicas=most, room=room)
