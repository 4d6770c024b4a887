"""Puts the plan, the cache, the scheduler and the model together, and takes one step at a time."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from cache.paged import PagedCache
from cache.pool import BlockPool
from config.settings import Settings
from engine.embedding.queue import EmbeddingQueue
from engine.failed_step import log_failed_step
from engine.messages import Abort, Embed, MapBlocks, ResetCache, Start, Stats, Step, Submit
from engine.scheduling.mask_pace import MaskPace
from engine.scheduling.prompt_pace import PromptPace
from engine.scheduling.scheduler import Drafter, Schedule, Scheduler
from engine.scheduling.sequence import Result
from engine.speculation.draft_model import ModelDrafter
from engine.speculation.ngram import NgramDrafter
from engine.speculation.pace import most_drafts
from engine.startup.device_choice import build_parts
from engine.startup.plan_log import log_plan
from engine.structured.compiler import GrammarCompiler
from engine.structured.matchers import Matchers


class Engine:
    def __init__(self, settings: Settings, start: Start, wake: Callable[[], object] = lambda: None) -> None:
        """Another thread calls `wake` when a step has work to do although the engine is not busy."""
        matchers = start.vocabulary and Matchers(start.vocabulary)  # first, so that the free memory allows for it
        self._parts = parts = build_parts(settings, start)
        self.machine, self.plan, self.backend, self.storage = parts.machine, parts.plan, parts.backend, parts.storage
        plan = parts.plan
        self.pool = BlockPool(plan.blocks, plan.slab_blocks, self.storage)
        drafter = self._drafter(settings, start)
        cache = PagedCache(plan.layout, self.pool)
        self.scheduler = Scheduler(cache, settings.max_num_seqs, settings.max_num_batched_tokens, drafter)
        vocabulary = min(start.spec.vocab_size, start.tokenizer_size)
        model_drafter = drafter if isinstance(drafter, ModelDrafter) else None
        self._runner = parts.runner(parts.models.target, self.backend, self.storage, vocabulary, model_drafter)
        self._grammars = GrammarCompiler(matchers, vocabulary, wake) if matchers else None
        self._encoder_calls = 0
        self._embeddings = self._embedding_queue(settings)
        self.clock: Callable[[], float] = time.perf_counter
        self._pace, self._mask_pace = PromptPace(), MaskPace()
        self._dropped_blocks: list[int] = []
        self._map_wanted = False
        if start.machine is None:  # a successor's plan is no news
            log_plan(plan)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._embeddings)

    @property
    def compiling(self) -> bool:
        return bool(self._grammars)

    @property
    def progress(self) -> int:
        """Grows layer by layer within a step. Any thread may read it."""
        return sum(list(self.backend.launches.values())) + self._runner.scored_chunks + self._encoder_calls

    def receive(self, message: Submit | Embed | ResetCache | MapBlocks | Abort) -> None:
        match message:
            case Submit() if message.sampling.grammar is not None:
                assert self._grammars is not None
                self._grammars.submit(message, message.sampling.grammar)
            case Submit():
                self.scheduler.submit(message)
            case Embed():
                assert self._embeddings is not None
                self._embeddings.submit(message)
            case ResetCache():
                self._dropped_blocks.append(self.pool.drop_cached())
            case MapBlocks():
                self._map_wanted = True
            case Abort():
                self.scheduler.abort(message.request, message.choice)
                if self._grammars:
                    self._grammars.abort(message.request, message.choice)
                if self._embeddings:
                    self._embeddings.abort(message.request)

    def step(self) -> Step:
        """Takes one step of generation, and one piece of the embeddings if it is their turn."""
        compiled, uncompiled = self._grammars.take() if self._grammars else ([], [])
        for submit, constraints, aborted in compiled:
            self.scheduler.submit(submit, constraints)
            for choice in aborted:
                self.scheduler.abort(submit.request, choice)
        contested = bool(self.scheduler.running or self.scheduler.waiting)
        embedded, unembedded = self._embeddings.step(contested) if self._embeddings else ([], [])
        if unembedded:
            self._parts.check_device()
        resting = self._mask_pace.resting([sequence.request for sequence in self.scheduler.seated])
        schedule, started = self.scheduler.schedule(self._pace.allowance, resting), self.clock()
        results = self._execute(schedule) if schedule.windows else []
        self._observe(schedule, self.clock() - started)
        outputs, failures = self.scheduler.commit(schedule, results)
        dropped, self._dropped_blocks = self._dropped_blocks, []
        block_map, self._map_wanted = self.pool.states() if self._map_wanted else None, False
        return Step(outputs, uncompiled + unembedded + failures, self.stats(), embedded, dropped, block_map)

    def cache_fields(self) -> dict[str, Any]:
        return self.plan.cache_fields() | {"blocks": self.pool.capacity, "slab_blocks": self.pool.slab_blocks}

    def stats(self) -> Stats:
        return Stats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + len(self._grammars or ()) + len(self._embeddings or ()),
            used_blocks=self.pool.used,
            cached_blocks=self.pool.cached,
            slabs=self.pool.slabs,
            preemptions=self.scheduler.preemptions,
            draft_tokens=self.scheduler.draft_tokens,
            accepted_draft_tokens=self.scheduler.accepted_draft_tokens,
            attention_launches=dict(self.backend.launches),
        )

    def _execute(self, schedule: Schedule) -> list[Result]:
        try:
            return self._runner.execute(schedule)
        except Exception as error:  # nothing of the step has been published, so the worker can go on
            self._parts.check_device()  # a broken GPU ends the worker, whose successor takes the requests up
            requests = len({window.sequence.request for window in schedule.windows})
            log_failed_step(requests)
            failed = Result(error=f"The model's step failed: {error!r}", among_others=requests > 1)
            return [failed] * len(schedule.windows)

    def _observe(self, schedule: Schedule, seconds: float) -> None:
        masks: defaultdict[int, float] = defaultdict(float)
        for window in schedule.windows:
            for sequence in (window.sequence, *window.sequence.followers):
                if constraint := sequence.constraint:
                    masks[sequence.request] += constraint.seconds
                    constraint.seconds = 0.0
        self._mask_pace.observe(seconds, masks)
        rows = sum(window.end - window.start for window in schedule.windows)
        self._pace.observe(seconds, rows, schedule.prompt_tokens)

    def _drafter(self, settings: Settings, start: Start) -> Drafter | None:
        most, pinned = most_drafts(settings), settings.speculative_tokens != "auto"
        if start.draft is None or (model := self._parts.models.draft) is None:
            return NgramDrafter(most, pinned) if most else None
        spec = start.draft.spec
        sampler = self._parts.sampler(self.backend, min(spec.vocab_size, start.spec.vocab_size, start.tokenizer_size))
        cost = spec.weight_bytes(self.plan.precision) / start.spec.weight_bytes(self.plan.precision)
        return ModelDrafter(model, sampler, self.storage, cost, most, pinned)

    def _embedding_queue(self, settings: Settings) -> EmbeddingQueue | None:
        if (encode := self._parts.models.encode) is None:
            return None

        def count(*_: object) -> None:
            self._encoder_calls += 1

        torch.nn.modules.module.register_module_forward_hook(count)  # the encoder launches none of our attention
        return EmbeddingQueue(encode, settings.max_num_batched_tokens)
