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
        """How many of that share fit."""
        by_host = min(self.cores // share.cores, self.memory // max(1, share.memory))
        return min(by_host, self.gpus // share.gpus) if share.gpus else by_host


@dataclass(frozen=True)
class Share:
    """What one replica takes: one part that holds all its stages, or a part for each stage, across nodes."""

    part: Resources
    parts: int = 1

    @property
    def total(self) -> Resources:
        return Resources(self.part.cores * self.parts, self.part.memory * self.parts, self.part.gpus * self.parts)

    def room_in(self, hosts: Sequence[Resources]) -> int:
        """How many replicas the hosts hold. On the CPU, no two parts of one replica lie on the same host."""
        places = [host.holds(self.part) for host in hosts]
        replicas = sum(places) // self.parts
        while not self.part.gpus and sum(min(each, replicas) for each in places) < replicas * self.parts:
            replicas -= 1
        return replicas


def divide(hosts: Sequence[Resources], replicas: int, settings: Settings) -> Share:
    """Returns one replica's share of the hosts.

    That is `threads` and `memory-limit` where they are set, or else the equal share that lets all the replicas fit.
    A replica's stages stay on one host, unless crossing hosts makes room for more replicas or gives each more memory.
    """
    stages = settings.stage_count or 1
    if settings.device == "cuda":
        hosts = [host for host in hosts if host.gpus]
    if not hosts:
        _check_without_hosts(settings)

    def worth(share: Share) -> tuple[int, int]:
        return min(replicas, share.room_in(hosts)), share.total.memory

    together = _share(hosts, replicas, settings, parts=1)
    if stages == 1 or (settings.threads or stages) < stages:
        return together
    apart = _share(hosts, replicas, settings, parts=stages)
    return apart if apart.room_in(hosts) and worth(apart) > worth(together) else together


def _share(hosts: Sequence[Resources], replicas: int, settings: Settings, parts: int) -> Share:
    """A replica's share in so many equal parts. Each stage has at least one core.

    With GPUs, each stage gets one and the cores that go with it. `memory-limit` is then the GPU's, so Ray reserves no
    memory.
    """
    stages = (settings.stage_count or 1) // parts  # in one part
    cores = (settings.threads or 0) // parts
    if settings.device == "cuda":
        cores = cores or stages * max(1, min(host.cores // host.gpus for host in hosts))
        return Share(Resources(cores=cores, memory=0, gpus=stages), parts)
    per_host = math.ceil(replicas * parts / max(1, len(hosts)))
    cores = cores or max(stages, min(host.cores for host in hosts) // per_host)
    if settings.memory_limit is None:
        return Share(Resources(cores, min(host.memory for host in hosts) // per_host), parts)
    return Share(Resources(cores, settings.memory_limit // parts), parts)


def _check_without_hosts(settings: Settings) -> None:
    """Raises StartupError unless the settings state a share, as they must for a cluster that has yet to add nodes."""
    if settings.device == "cuda":
        if settings.threads is None:
            raise StartupError("device is cuda, but Ray finds no GPU. On a cluster that adds nodes, set --threads.")
    elif settings.threads is None or settings.memory_limit is None:
        raise StartupError("The Ray cluster has no node with CPUs yet. Set --threads and --memory-limit.")


def check_gpus(host: Resources, replicas: int, stages: int) -> None:
    """Raises StartupError unless the host has a GPU for each stage of each replica."""
    if host.gpus >= replicas * stages:
        return
    needs = "a GPU of its own" if stages == 1 else f"{stages} GPUs of its own, one for each stage"
    lower = "replicas" if stages == 1 else "replicas or of stages"
    raise StartupError(
        f"device is cuda, so each of the {replicas} replicas needs {needs}, but Ray finds {host.gpus}. "
        f"Lower the number of {lower}, or check CUDA_VISIBLE_DEVICES."
    )


def check_memory(host: Resources, replicas: int, share: Resources) -> None:
    """Raises StartupError unless the host has the memory for every replica's share."""
    if replicas * share.memory > host.memory:
        raise StartupError(
            f"{replicas} replicas with a memory-limit of {format_size(share.memory)} each do not fit in the "
            f"{format_size(host.memory)} that is free beside Ray. Lower the limit, or the number of replicas."
        )
