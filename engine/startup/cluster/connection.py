"""Connects this process to a Ray cluster as a driver of its own, so that all it reserves there ends with it."""

import contextlib
import logging
import random
import socket
import threading
from concurrent.futures import Future
from pathlib import Path

import ray
from ray._private.state import available_resources_per_node  # `ray.available_resources` has only the sum

from config.errors import StartupError, first_line
from config.settings import Settings
from engine.startup.cluster.shares import Resources

_KNOCK_SECONDS = 5
_CONNECT_SECONDS = 20  # Ray itself would try for minutes
_REMEDY = "Start one with `ray start --head`, and add each other machine with `ray start --address HOST:PORT`."


def connect(address: str) -> None:
    """Connects to the cluster, of which this machine must be a node. Raises StartupError if it cannot."""
    if address != "auto":
        _knock(address)
    connected = Future[None]()

    def initialize() -> None:
        try:
            ray.init(address, configure_logging=False, log_to_driver=False)
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    logging.getLogger("ray").setLevel(logging.ERROR)
    # Ray puts this folder first in its actors' imports, and the operator's may hold a config.py.
    with contextlib.chdir(Path(__file__).parents[3]):
        threading.Thread(target=initialize, name="ray.init", daemon=True).start()
        try:
            connected.result(_CONNECT_SECONDS)
        except TimeoutError:
            raise StartupError(
                f"ray-address is {address}, but Ray has not connected after {_CONNECT_SECONDS} seconds. This machine "
                "must be a node of a running cluster: add it with `ray start --address HOST:PORT`."
            ) from None
        except ConnectionError as error:
            raise StartupError(f"ray-address is {address}, but no Ray cluster was found. {_REMEDY}") from error
        except Exception as error:
            raise StartupError(f"ray-address is {address}, but Ray cannot connect ({first_line(error)}).") from error


def free_resources(settings: Settings) -> tuple[Resources, list[Resources]]:
    """What this machine's node has free, and what the other living ones have.

    Those come in a random order, so that workers that start together, or one that tries again, choose differently.
    """
    own_id = ray.get_runtime_context().get_node_id()
    available = available_resources_per_node()  # type: ignore[no-untyped-call]
    nodes = {}
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        free = available.get(node["NodeID"], {})
        if node["Alive"] or node["NodeID"] == own_id:
            cores, gpus, memory = (int(free.get(resource, 0)) for resource in ("CPU", "GPU", "memory"))
            nodes[node["NodeID"]] = Resources(node["NodeID"], node["NodeName"], cores, gpus, memory)
    own = nodes.pop(own_id)
    others = list(nodes.values())
    if settings.first_stage_is_reserved:
        on_gpu = settings.device == "cuda"
        if on_gpu:
            others.append(own)
        own = own._replace(cores=settings.threads or 1, gpus=1 if on_gpu else 0)
    random.shuffle(others)
    return own, others


def _knock(address: str) -> None:
    """Refuses an address at which nothing listens, without Ray's many tries."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16) or "/" in host:
        raise StartupError(f"ray-address is {address}, but it must be auto, or the HOST:PORT of the cluster's head.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(
            f"ray-address is {address}, but no Ray cluster answers there ({cause}). {_REMEDY}"
        ) from error
