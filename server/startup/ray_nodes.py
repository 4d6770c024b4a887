"""Asks a Ray cluster what its nodes have for a model's stages."""

import importlib.util
import subprocess
import sys

import msgspec

from config.errors import StartupError
from config.settings import Settings
from engine.messages import Node


def check_ray_settings(settings: Settings) -> None:
    """Raises StartupError if `ray-address` is set, and no cluster could run the stages."""
    if not settings.ray_address:
        return
    if importlib.util.find_spec("ray") is None:
        raise StartupError(
            f"ray-address is {settings.ray_address}, but Ray is not installed. In Octavo's folder on each machine, "
            "install it with: pip install '.[ray]'"
        )
    if settings.models:
        raise StartupError(
            "The models of a models file share this machine's memory, so ray-address must be unset. Serve a model "
            "whose stages are on a cluster by itself."
        )
    if (settings.stage_count or 1) < 2:
        raise StartupError(
            f"ray-address is {settings.ray_address}, but the model has one stage, which runs on this machine. Ask for "
            "2 or more with --pipeline-parallel-size, or serve whole replicas with `octavo ray --address`."
        )


def find_nodes(settings: Settings) -> tuple[Node, ...]:
    """Each stage's node, as a worker would find it now. Raises StartupError if the cluster cannot run the stages.

    A child process asks, since the front end keeps torch out, and Ray publishes its driver's command line with any key.
    """
    command = [sys.executable, "-P", "-m", "engine.startup.cluster"]
    child = subprocess.run(command, input=msgspec.json.encode(settings.to_wire()), stdout=subprocess.PIPE)
    if child.returncode:
        raise StartupError(f"Asking the Ray cluster at {settings.ray_address} failed with status {child.returncode}.")
    found: tuple[Node, ...] | str = msgspec.json.decode(child.stdout.splitlines()[-1], type=tuple[Node, ...] | str)
    if isinstance(found, str):
        raise StartupError(found)
    return found
