"""Reads every model's configs, and plans each within its share. `serve` and `plan` read this one result."""

from dataclasses import dataclass
from functools import cache

import structlog

from config.errors import StartupError, first_line
from config.file_stamps import FileStamps
from config.machine import measure_memory
from config.settings import Settings
from engine.kernels.gpu import Gpu, NoGpu
from engine.startup.encoder_plan import EncoderPlan
from engine.startup.planning import MemoryPlan
from server.fleet.shares import Need, divide, share_in_turns
from server.startup.encoders.encoder_set import EncoderSet
from server.startup.gpu_probe import probe_gpu
from server.startup.model_set import ModelSet, read_models
from server.startup.plan import foresee

_LEAST_TOKENS = 4096  # of context, below which a model rather takes turns with others


@dataclass(frozen=True)
class Surveyed:
    settings: Settings  # with its share as memory_limit
    device: str
    plan: MemoryPlan | EncoderPlan
    contexts: dict[str, int]  # by the name of each model that it serves
    roles: frozenset[str]  # "generation", and those of its encoders
    files: FileStamps  # that the plan was made from

    @property
    def share(self) -> int:
        assert self.settings.memory_limit is not None
        return self.settings.memory_limit


class Survey:
    def __init__(self, settings: Settings, tables: dict[str, Settings], rehearse: bool = False) -> None:
        """A model that cannot be read is one of the `failures`, and no reason to do without the others."""
        self._tables, self._limit, self._free = tables, settings.memory_limit, measure_memory()
        self._probe = cache(lambda device: probe_gpu(Settings(device=device)))
        self.available: dict[str, int] = {}  # by device
        self._bounds: dict[str, dict[str, int]] = {}  # by device: what bounds all its models together
        self.failures: dict[str, str] = {}
        self.models: dict[str, Surveyed] = {}
        read: dict[str, tuple[ModelSet | EncoderSet, str, Need]] = {}
        for name in tables:
            with structlog.contextvars.bound_contextvars(model_name=name):
                try:
                    read[name] = self._read(name, rehearse)
                except StartupError as error:
                    self.failures[name] = str(error)
        shares: dict[str, int] = {}
        for device, available in self.available.items():
            shares |= divide(available, {name: need for name, (_, own, need) in read.items() if own == device})
        self._shares = {(name, device, need): shares[name] for name, (_, device, need) in read.items()}
        for name, (models, device, _) in read.items():
            try:
                self.models[name] = self._within(name, models, device, shares[name])
            except StartupError as error:
                self.failures[name] = str(error)

    def again(self, name: str) -> Surveyed:
        """Plans a model that failed, or whose files have changed.

        The others keep their shares, so unless it needs what it did at the start, it takes turns with them.
        """
        models, device, need = self._read(name, rehearse=False)
        in_turns = share_in_turns(self.available[device], need, len(self._tables))
        return self._within(name, models, device, self._shares.get((name, device, need), in_turns))

    def _read(self, name: str, rehearse: bool) -> tuple[ModelSet | EncoderSet, str, Need]:
        settings = self._tables[name]
        try:
            models = read_models(settings, serving=False)
            if rehearse:
                models.rehearse()
        except (OSError, ValueError) as error:
            raise StartupError(f"Its files cannot be read: {first_line(error)}") from error
        plan = foresee(settings.model_copy(update={"memory_limit": self._limit}), models, self._free, self._gpu)
        device = "cuda" if isinstance(plan, MemoryPlan) and plan.gpu else "cpu"
        self.available.setdefault(device, plan.available_bytes)
        if isinstance(plan, MemoryPlan):
            self._bounds.setdefault(device, plan.bounds)
        need = _need(settings, plan)
        return models, device, Need(*(min(each, settings.memory_limit or each) for each in need))

    def _gpu(self, settings: Settings) -> Gpu | NoGpu:
        return self._probe(settings.device)

    def _within(self, name: str, models: ModelSet | EncoderSet, device: str, share: int) -> Surveyed:
        settings = self._tables[name]
        if device == "cpu":
            settings = settings.model_copy(update={"device": "cpu"})
        # The worker is told what its share came from, so that it can name the real cause of a shortage.
        bounds = dict(self._bounds.get(device, {}))
        if settings.memory_limit:
            bounds["model_memory_limit"] = settings.memory_limit
        settings = settings.within_memory(bounds | {"model_share": share})
        plan, roles = foresee(settings, models, self._free, self._gpu), set[str]()
        contexts = dict.fromkeys([*settings.model_names, *settings.adapters], plan.max_model_len)
        encoders = models.encoders if isinstance(models, ModelSet) else models
        for spec in encoders.specs:
            contexts.setdefault(encoders.names(spec.role)[0], spec.max_tokens)
            roles.add(spec.role)
        if models is not encoders:
            roles.add("generation")
        return Surveyed(settings, device, plan, contexts, frozenset(roles), models.stamps())


def _need(settings: Settings, plan: MemoryPlan | EncoderPlan) -> Need:
    if isinstance(plan, EncoderPlan):
        return Need(plan.parts_bytes, plan.parts_bytes)
    if isinstance(settings.kv_cache_budget, int):
        return Need(*[plan.memory_with(settings.kv_cache_budget)] * 2)
    least = plan.wanted_model_len if settings.max_model_len else min(plan.wanted_model_len, _LEAST_TOKENS)
    most = plan.memory_with(settings.max_num_seqs * plan.budget_for(plan.wanted_model_len))
    return Need(plan.memory_for(least), most)
