"""Starts a Ray of our own or connects to one, and works out what each replica may take of it."""

import contextlib
import io
import logging
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import structlog
from ray._raylet import setproctitle  # type: ignore[attr-defined]

from config.errors import StartupError
from config.machine import default_threads, free_memory
from config.replicas import RayConfig, Resources, check_memory, divide
from config.settings import Settings
from config.sizes import format_size

log = structlog.get_logger()

_OBJECT_STORE_BYTES = 512 << 20  # large bodies pass through it
_RAY_BYTES = (1 << 30) + _OBJECT_STORE_BYTES  # with Ray's own processes and the endpoint


@contextlib.contextmanager
def connected(config: RayConfig, **options: Any) -> Iterator[None]:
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
def divided(settings: Settings, config: RayConfig) -> Iterator[Resources]:
    """Connects, and gives one replica's share. It is fixed at the start, so it allows for the most replicas."""
    most = config.autoscaling_config.max_replicas
    if config.address:
        with connected(config):
            offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
            hosts = [Resources(int(each["CPU"]), int(each.get("memory", 0))) for each in offers if each.get("CPU")]
            share = divide(hosts, most, settings)
            _announce(share, most, hosts, "The others wait until it has more nodes.")
            yield share
        return
    host = Resources(default_threads(), max(0, free_memory() - _RAY_BYTES))
    share = divide([host], most, settings)
    check_memory(host, most, share)
    _announce(share, most, [host], "They will compete for its cores.")
    room = {"num_cpus": most * share.cores, "num_gpus": 0, "_memory": host.memory}
    with connected(config, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **room):
        yield share


def _announce(share: Resources, most: int, hosts: list[Resources], otherwise: str) -> None:
    threads = f"{share.cores} thread{'s' * (share.cores > 1)}"
    message = f"Each of up to {most} replicas gets {threads} and {format_size(share.memory)}."
    log.info("replica_share", message=message, replicas=most, threads=share.cores, memory_limit=share.memory)
    if (room := sum(host.holds(share) for host in hosts)) < most:
        message = f"The cluster has room for {room} of the {most} replicas. {otherwise}"
        log.warning("replicas_exceed_cluster", message=message, replicas=most, room=room)
