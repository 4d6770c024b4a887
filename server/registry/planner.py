"""Divides each device's memory among several models, and plans each within its share.

A share is the `memory-limit` by which a model's worker plans. `serve` and `plan` read this one result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import structlog

from config.errors import StartupError, first_line
from config.file_stamps import FileStamps
from config.machine import measure_memory
from config.settings import Settings
from engine.startup.device_choice import FoundGpus
from engine.startup.encoder_plan import EncoderPlan
from engine.startup.planning import USEFUL_TOKENS, MemoryPlan
from server.startup.encoders.encoder_set import EncoderSet
from server.startup.model_set import ModelSet, read_models
from server.startup.plan import predict_plan, probe_gpu


class Need(NamedTuple):
    """The bytes of memory that a model can use."""

    least: int  # with a cache that is worth having
    most: int  # beyond which its cache could hold only prefixes


@dataclass(frozen=True)
class PlannedModel:
    """What is known of a model without loading it."""

    settings: Settings  # with its share as memory_limit
    device: str
    plan: MemoryPlan | EncoderPlan
    contexts: dict[str, int]  # by the name of each model that it serves
    roles: frozenset[str]  # "generation", and those of its encoders
    files: FileStamps  # that the plan was made from

    @property
    def share(self) -> int:
        """Its bytes of the device's memory."""
        assert self.settings.memory_limit is not None
        return self.settings.memory_limit


@dataclass(frozen=True)
class _Reading:
    """A model whose configs have been read, and that has no share yet."""

    models: ModelSet | EncoderSet
    device: str
    need: Need


class ModelPlanner:
    """Reads the configs of every table of a models file, and gives each model its share and its plan."""

    def __init__(self, settings: Settings, tables: dict[str, Settings], rehearse: bool = False) -> None:
        """A model that cannot be read is one of the `failures`, and no reason to do without the others."""
        self.available: dict[str, int] = {}  # bytes, by device
        self.models: dict[str, PlannedModel] = {}
        self.failures: dict[str, str] = {}
        self._tables = tables
        self._limit = settings.memory_limit
        self._free = measure_memory()
        self._probe = cache(lambda device: probe_gpu(Settings(device=device)))
        self._bounds: dict[str, dict[str, int]] = {}  # by device: what bounds all its models together

        readings: dict[str, _Reading] = {}
        for name in tables:
            with structlog.contextvars.bound_contextvars(model_name=name):
                try:
                    readings[name] = self._read(name, rehearse)
                except StartupError as error:
                    self.failures[name] = str(error)
        shares: dict[str, int] = {}
        for device, available in self.available.items():
            shares |= divide(available, {name: each.need for name, each in readings.items() if each.device == device})
        self._first_shares = {(name, each.device, each.need): shares[name] for name, each in readings.items()}
        for name, reading in readings.items():
            try:
                self.models[name] = self._plan_within(name, reading, shares[name])
            except StartupError as error:
                self.failures[name] = str(error)

    def plan_again(self, name: str) -> PlannedModel:
        """Plans a model that failed, or whose files have changed.

        The others keep their shares, so unless it needs what it did at the start, it takes turns with them.
        """
        reading = self._read(name, rehearse=False)
        in_turns = share_in_turns(self.available[reading.device], reading.need, len(self._tables))
        share = self._first_shares.get((name, reading.device, reading.need), in_turns)
        return self._plan_within(name, reading, share)

    def _read(self, name: str, rehearse: bool) -> _Reading:
        """Reads a model's configs, and plans it as if it were alone in order to learn its device and its need."""
        settings = self._tables[name]
        try:
            models = read_models(settings, serving=False)
            if rehearse:
                models.rehearse()
        except (OSError, ValueError) as error:
            raise StartupError(f"Its files cannot be read: {first_line(error)}") from error
        plan = predict_plan(settings.model_copy(update={"memory_limit": self._limit}), models, self._free, self._gpu)
        device = "cuda" if plan.gpu else "cpu"
        self.available.setdefault(device, plan.available_bytes)
        self._bounds.setdefault(device, plan.bounds)
        need = _need_of(settings, plan)
        if limit := settings.memory_limit:
            need = Need(least=min(need.least, limit), most=min(need.most, limit))
        return _Reading(models, device, need)

    def _gpu(self, settings: Settings) -> FoundGpus:
        return self._probe(settings.device)

    def _plan_within(self, name: str, reading: _Reading, share: int) -> PlannedModel:
        settings = self._tables[name]
        if reading.device == "cpu":
            settings = settings.model_copy(update={"device": "cpu"})
        # The worker is told what its share came from, so that it can name the real cause of a shortage.
        bounds = dict(self._bounds.get(reading.device, {}))
        if settings.memory_limit:
            bounds["model_memory_limit"] = settings.memory_limit
        settings = settings.within_memory(bounds | {"model_share": share})
        models = reading.models
        plan = predict_plan(settings, models, self._free, self._gpu)
        contexts = dict.fromkeys([*settings.model_names, *settings.adapters], plan.max_model_len)
        roles = {"generation"} if isinstance(models, ModelSet) else set()
        encoders = models.encoders if isinstance(models, ModelSet) else models
        for spec in encoders.specs:
            contexts.setdefault(encoders.names(spec.role)[0], spec.max_tokens)
            roles.add(spec.role)
        return PlannedModel(settings, reading.device, plan, contexts, frozenset(roles), models.stamps())


def divide(available: int, needs: Mapping[str, Need]) -> dict[str, int]:
    """Gives each of one device's models its share.

    If all fit at once, they split the rest evenly. If not, each takes a part of what it leaves when alone.
    """
    spare = available - sum(need.least for need in needs.values())
    if spare < 0:
        return {name: share_in_turns(available, need, len(needs)) for name, need in needs.items()}
    shares = {}
    modest_first = sorted(needs, key=lambda name: needs[name].most - needs[name].least)
    for place, name in enumerate(modest_first):
        need = needs[name]
        shares[name] = min(need.most, need.least + spare // (len(needs) - place))
        spare -= shares[name] - need.least
    return {name: shares[name] for name in needs}


def share_in_turns(available: int, need: Need, models: int) -> int:
    """The share of a model that takes turns with others. One that is too large gets all there is, as if alone."""
    return min(available, need.most, need.least + max(0, available - need.least) // models)


def _need_of(settings: Settings, plan: MemoryPlan | EncoderPlan) -> Need:
    if isinstance(plan, EncoderPlan):
        return Need(least=plan.parts_bytes, most=plan.parts_bytes)
    if isinstance(settings.kv_cache_budget, int):
        exact = plan.memory_with(settings.kv_cache_budget)
        return Need(least=exact, most=exact)
    least_tokens = plan.wanted_model_len if settings.max_model_len else min(plan.wanted_model_len, USEFUL_TOKENS)
    most = plan.memory_with(settings.max_num_seqs * plan.budget_for(plan.wanted_model_len))
    return Need(least=plan.memory_for(least_tokens), most=most)
