"""Puts the plan, the cache, the scheduler and the model together, and takes one step at a time."""

from pathlib import Path
from typing import Any

import structlog
import torch

from cache.paged import PagedCache
from cache.pool import BlockPool
from cache.storage import SlabStorage
from config.machine import default_threads, free_memory
from config.settings import Settings
from engine.kernels.choice import choose_backend
from engine.messages import Start, Stats, Step
from engine.models.loading import load_model
from engine.planning import log_plan, plan_memory
from engine.runner import Runner
from engine.scheduler import Scheduler
from engine.sequence import Result


class Engine:
    def __init__(self, settings: Settings, start: Start) -> None:
        spec, threads = start.spec, settings.threads or default_threads()
        torch.set_num_threads(threads)
        self.plan = plan = plan_memory(settings, spec, threads, free_memory())
        self.backend = choose_backend(settings, threads, plan.reserve_bytes)
        layers = [(kind, plan.layout.place(i)) for i, kind in enumerate(spec.layer_kinds(plan.dtype))]
        model = load_model(spec, Path(start.folder), plan.dtype, plan.max_model_len, layers, self.backend)
        self.storage = SlabStorage(plan.layout.block_bytes, self._may_grow)
        self.pool = BlockPool(plan.blocks, plan.slab_blocks, self.storage)
        cache = PagedCache(plan.layout, self.pool)
        self.scheduler = Scheduler(cache, settings.max_num_seqs, settings.max_num_batched_tokens)
        self._runner = Runner(model, self.backend, self.storage, min(spec.vocab_size, start.tokenizer_size))
        log_plan(plan)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> Step:
        schedule = self.scheduler.schedule()
        try:
            results = self._runner.execute(schedule) if schedule.windows else []
        except Exception as error:  # nothing of the step has been published, so the other requests can go on
            structlog.get_logger().exception("step_failed", message="A step failed, and its requests with it.")
            results = [Result(error=f"The model's step failed: {error!r}") for _ in schedule.windows]
        outputs, failures = self.scheduler.commit(schedule, results)
        return Step(outputs, failures, self.stats())

    def cache_fields(self) -> dict[str, Any]:
        return self.plan.cache_fields() | {"blocks": self.pool.capacity, "slab_blocks": self.pool.slab_blocks}

    def stats(self) -> Stats:
        return Stats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            used_blocks=self.pool.used,
            cached_blocks=self.pool.cached,
            slabs=self.pool.slabs,
            preemptions=self.scheduler.preemptions,
            draft_tokens=0,
            accepted_draft_tokens=0,
            attention_launches=dict(self.backend.launches),
        )

    def _may_grow(self, committed_bytes: int, more_bytes: int) -> bool:
        return self.plan.blocks is not None or self.plan.may_grow(committed_bytes, more_bytes, free_memory())
