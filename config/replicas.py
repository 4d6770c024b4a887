"""The file that `octavo ray` reads, and each replica's share of a host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from config.errors import SettingError, StartupError
from config.settings import Settings
from config.sizes import format_size
from config.text_file import read_text


class Autoscaling(BaseModel):
    """How many replicas run. Ray Serve checks the fields that are not named here."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    min_replicas: int = Field(2, ge=1)
    max_replicas: int = Field(2, ge=1)
    target_ongoing_requests: float = Field(16, gt=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas, {self.min_replicas}, is above max_replicas, {self.max_replicas}")
        return self


class RayConfig(BaseModel):
    """The content of the file that `octavo ray --config` names."""

    model_config = ConfigDict(extra="forbid", strict=True)

    address: str | None = None
    name: str = Field("octavo", pattern=r"^[\w-]+$")
    autoscaling_config: Autoscaling = Field(default_factory=lambda: Autoscaling.model_validate({}))
    imbalanced_threshold: int = Field(8, ge=0)


def read_ray_config(path: str | None, address: str | None, replicas: int | None) -> RayConfig:
    """Reads the file at `path`, if there is one. The flags `address` and `replicas` take priority over it."""
    import yaml

    if replicas is not None and replicas < 1:
        raise SettingError(f"Invalid replicas {replicas}. Accepted: a positive integer.")
    try:
        text = read_text(Path(path).expanduser()) if path else ""
        fields: Any = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise SettingError(f"{path} is not valid YAML{where}.") from None
    except ValueError as error:
        raise SettingError(f"Cannot read {path}: {error}.") from None
    try:
        config = RayConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "it should be a mapping" if problem["type"] == "model_type" else problem["msg"]
        if problem["type"] == "extra_forbidden":
            reason = f"the fields are {', '.join(RayConfig.model_fields)}; settings are flags, variables or in .env"
        place = ".".join(map(str, problem["loc"])) or "content"
        raise SettingError(f"Invalid {place} in {path}: {reason.removeprefix('Value error, ')}.") from None
    config.address = address or config.address
    if replicas:
        config.autoscaling_config.min_replicas = config.autoscaling_config.max_replicas = replicas
    return config


@dataclass(frozen=True)
class Resources:
    """What a host offers, or what a replica takes."""

    cores: int
    memory: int  # the host's
    gpus: int = 0

    def holds(self, share: "Resources") -> int:
        """How many replicas of that share fit."""
        by_host = min(self.cores // share.cores, self.memory // max(1, share.memory))
        return min(by_host, self.gpus // share.gpus) if share.gpus else by_host


def divide(hosts: Sequence[Resources], replicas: int, settings: Settings) -> Resources:
    """Returns one replica's share of a host.

    That is `threads` and `memory-limit` where they are set, or else the equal share that lets all the replicas fit.
    """
    if settings.device == "cuda":
        return _divide_with_gpus([host for host in hosts if host.gpus], settings)
    if not hosts:
        if settings.threads is None or settings.memory_limit is None:
            raise StartupError("The Ray cluster has no node with CPUs yet. Set --threads and --memory-limit.")
        return Resources(settings.threads, settings.memory_limit)
    per_host = math.ceil(replicas / len(hosts))
    cores = settings.threads or max(1, min(host.cores for host in hosts) // per_host)
    memory = min(host.memory for host in hosts) // per_host if settings.memory_limit is None else settings.memory_limit
    return Resources(cores, memory)


def _divide_with_gpus(hosts: Sequence[Resources], settings: Settings) -> Resources:
    """Gives each replica one GPU, and the cores that go with it.

    Its `memory-limit` is the GPU's, so Ray reserves no memory.
    """
    if not hosts and settings.threads is None:
        raise StartupError("device is cuda, but Ray finds no GPU. On a cluster that adds nodes, set --threads.")
    cores = settings.threads or max(1, min(host.cores // host.gpus for host in hosts))
    return Resources(cores=cores, memory=0, gpus=1)


def check_gpus(host: Resources, replicas: int) -> None:
    """Raises StartupError unless the host has a GPU for each replica."""
    if host.gpus < replicas:
        raise StartupError(
            f"device is cuda, so each of the {replicas} replicas needs a GPU of its own, but Ray finds {host.gpus}. "
            "Lower the number of replicas, or check CUDA_VISIBLE_DEVICES."
        )


def check_memory(host: Resources, replicas: int, share: Resources) -> None:
    """Raises StartupError unless the host has the memory for every replica's share."""
    if replicas * share.memory > host.memory:
        raise StartupError(
            f"{replicas} replicas with a memory-limit of {format_size(share.memory)} each do not fit in the "
            f"{format_size(host.memory)} that is free beside Ray. Lower the limit, or the number of replicas."
        )
