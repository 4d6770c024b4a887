"""Puts the plan, the cache, the scheduler and the model together, and takes one step at a time."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import structlog
from msgspec.structs import replace

from cache.disk.tiered import TieredCache
from config.logs import startup_warnings
from config.settings import Settings
from engine.embedding.encoders import Encoders
from engine.execution.draft_head import DraftHeadRunner
from engine.execution.draft_model import DraftModelRunner
from engine.execution.runner import Runner
from engine.execution.step import Result
from engine.failed_step import log_failed_step
from engine.images.feature_store import FeatureStore
from engine.messages import (
    Abort,
    Embed,
    Failure,
    GeneratorModel,
    MapBlocks,
    Ready,
    ResetCache,
    Start,
    Stats,
    Step,
    Submit,
)
from engine.models.interface import WithHead
from engine.models.parameter_count import weight_bytes
from engine.scheduling.batch_share import Turn
from engine.scheduling.lanes import Lanes
from engine.scheduling.mask_pace import MaskPace
from engine.scheduling.prompt_pace import PromptPace
from engine.scheduling.prompt_rate import PromptRate
from engine.scheduling.scheduler import Drafter, Schedule, Scheduler
from engine.speculation.draft_head import HeadCosts, HeadDrafter
from engine.speculation.draft_model import ModelDrafter
from engine.speculation.ngram import NgramDrafter
from engine.speculation.pace import most_drafts
from engine.startup.plan_log import log_plan
from engine.startup.prefix_cache import build_with_cache
from engine.structured.compiler import GrammarCompiler
from engine.structured.matchers import Matchers

_TOWER_SECONDS = 0.1  # between two looks at new messages, while no stream waits
_DISK_SECONDS = 0.01  # likewise, while every sequence waits for the disk


class Engine:
    def __init__(self, settings: Settings, start: Start, wake: Callable[[], object] = lambda: None) -> None:
        """Another thread calls `wake` when a step has work to do although the engine is not busy."""
        generator = start.generator
        assert generator
        matchers = generator.vocabulary and Matchers(
            generator.vocabulary
        )  # first, so that the free memory allows for it
        components, cache, adapter_digests = build_with_cache(settings, generator, start.encoders, start.machine, wake)
        self.machine, self.plan, self.backend, self.storage, models = components
        plan, vocabulary, self._encoders = (
            self.plan,
            generator.drawable(generator.spec),
            Encoders(models.encoders, settings.max_num_batched_tokens),
        )
        self.pool, self.disk = cache.pool, cache if isinstance(cache, TieredCache) else None
        drafter = self._drafter(settings, generator)
        self._lanes = Lanes(cache, settings.max_num_seqs, settings.max_num_batched_tokens, drafter)
        self.scheduler, self._batch = self._lanes.both
        self.scheduler.adapter_digests = self._batch.adapter_digests = adapter_digests
        draft: DraftModelRunner | DraftHeadRunner | None = None
        if models.draft and generator.draft:
            draft = DraftModelRunner(models.draft, self.backend, self.storage, generator.drawable(generator.draft.spec))
        elif isinstance(models.target, WithHead) and (head := models.target.draft_head):
            draft = DraftHeadRunner(head, self.backend, self.storage)
        self._runner = Runner(models.target, self.backend, self.storage, vocabulary, draft)
        self._grammars = GrammarCompiler(matchers, vocabulary, wake) if matchers else None
        self._images: FeatureStore | None = None
        self._tower_failure: str | None = None
        if isinstance(models.tower, str):
            self._tower_failure = models.tower
        elif models.tower and generator.spec.vision:
            self._images = FeatureStore(models.tower, generator.spec.vision, generator.spec.hidden_size)
            self.scheduler.encoded = self._batch.encoded = self._runner.features = self._images.features
        self.clock: Callable[[], float] = time.perf_counter
        self._pace, self._mask_pace, self._prompt_rate = PromptPace(), MaskPace(), PromptRate()
        self._dropped_blocks: list[int] = []
        self._map_wanted, self._step_seconds = False, 0.0
        if start.machine is None:  # a successor's plan is no news
            log_plan(plan)
            if isinstance(drafter, HeadDrafter):
                message = f"Drafting with the model's MTP head{', and from n-grams' * drafter.uses_ngrams}."
                structlog.get_logger().info("draft_head_ready", message=message, ngrams=drafter.uses_ngrams)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or self._batch.busy or bool(self._encoders)

    @property
    def compiling(self) -> bool:
        return bool(self._grammars)

    @property
    def progress(self) -> int:
        """Grows layer by layer within a step. Any thread may read it."""
        encoded = self._encoders.progress + (self._images.progress if self._images else 0)
        return sum(list(self.backend.launches.values())) + self._runner.scored_chunks + encoded

    def receive(self, message: Submit | Embed | ResetCache | MapBlocks | Abort) -> None:
        match message:
            case Submit() if message.sampling.is_constrained:
                assert self._grammars is not None
                self._grammars.submit(message)
            case Submit():
                self._lanes.of(message).submit(message)
            case Embed():
                self._encoders.submit(message)
            case ResetCache():
                self._dropped_blocks.append(self.scheduler.cache.reset())
                if self._images:
                    self._images.forget(self._active.wanted_images())
            case MapBlocks():
                self._map_wanted = True
            case Abort():
                self._lanes.abort(message.request, message.choice)
                if self._grammars:
                    self._grammars.abort(message.request, message.choice)
                self._encoders.abort(message.request)

    def step(self) -> Step:
        """Takes one step of generation, a slice of any image, and a piece of the embeddings if it is their turn."""
        uncompiled, encoders = self._admit_compiled(), self._encoders
        embeds_batch, tokens_before = encoders.has_batch_work, encoders.encoded_tokens
        turn, turn_started = self._lanes.next_turn(encoders.interactive, embeds_batch), self.clock()
        scheduler = self._batch if turn.is_batch else self.scheduler
        embedded, unembedded = encoders.step(scheduler.busy, turn.is_batch, turn.most_tokens)
        if unembedded:
            self.backend.wait()
        unseen = self._encode_images(scheduler, turn)
        schedule, results = self._generate(scheduler, turn)
        outputs, failures = scheduler.commit(schedule, results)
        for failure in failures:
            self._lanes.abort(failure.request)  # one of its choices may be in the other lane
        seconds = self.clock() - turn_started
        self._lanes.observe(turn, schedule, seconds, encoders.encoded_tokens - tokens_before, embeds_batch)
        is_idle = not (results or encoders) and turn.most_tokens is None
        if self.disk and is_idle and any(each.tables.fetching for each in scheduler.running):
            self.disk.reader.wait(_DISK_SECONDS)
        if constraints := self._runner.constraints:
            live = {each.request for lane in self._lanes.both for each in (*lane.running, *lane.waiting)}
            for request in constraints.keys() - live:
                del constraints[request]
        dropped, self._dropped_blocks = self._dropped_blocks, []
        block_map, self._map_wanted = self.pool.states() if self._map_wanted else None, False
        step = Step(outputs, uncompiled + unembedded + unseen + failures, self.stats(), embedded, dropped, block_map)
        step.disk_failure = self.disk.catalog.failure if self.disk else None
        return step

    def cache_fields(self) -> dict[str, Any]:
        return self.plan.cache_fields() | {"blocks": self.pool.capacity, "slab_blocks": self.pool.slab_blocks}

    def ready(self) -> Ready:
        plan, state = self.plan, (startup_warnings(), self.machine, self._tower_failure)
        stats = replace(self.stats(), disk_pending_blocks=0)  # nothing has been computed that a stop should wait for
        return Ready(plan.max_model_len, self.cache_fields(), stats, plan.memory_fields(), *state)

    def stats(self) -> Stats:
        """The engine's gauges and counters. Batch work counts as waiting while there is any other."""
        lanes, running = self._lanes.both, len(self._active.running)
        others = len(self._grammars or ()) + len(self._encoders)
        stats = Stats(
            running=running,
            waiting=sum(len(lane.running) + len(lane.waiting) for lane in lanes) - running + others,
            used_blocks=self.pool.used,
            cached_blocks=self.pool.cached,
            slabs=self.pool.slabs,
            preemptions=sum(lane.preemptions for lane in lanes),
            draft_tokens=sum(lane.draft_tokens for lane in lanes),
            accepted_draft_tokens=sum(lane.accepted_draft_tokens for lane in lanes),
            attention_launches=dict(self.backend.launches),
            prompt_tokens_per_second=self._prompt_rate.at(time.monotonic()),
        )
        if disk := self.disk:
            stats.disk_pending_blocks = disk.writer.pending  # first, so that with none pending the rest is final
            stats.disk_blocks, stats.disk_bytes = len(disk.catalog), disk.catalog.bytes
            stats.disk_written_blocks, stats.disk_read_blocks = disk.writer.written, disk.reader.read
        return stats

    @property
    def _active(self) -> Scheduler:
        """The lane that gets most of the steps."""
        return self.scheduler if self.scheduler.busy or self._encoders.interactive else self._batch

    def _generate(self, scheduler: Scheduler, turn: Turn) -> tuple[Schedule, list[Result]]:
        """Schedules a step and runs it. A short one of batch work, between interactive ones, has its own pace."""
        is_paced = turn.most_tokens is None
        if is_paced:
            resting = self._mask_pace.resting([sequence.request for sequence in scheduler.in_slots])
            schedule = scheduler.schedule(self._pace.allowance, resting)
        else:
            schedule = scheduler.schedule(most_tokens=turn.most_tokens)
        started, began = self.clock(), time.monotonic()
        results = self._execute(schedule) if schedule.chunks else []
        self._prompt_rate.observe(began, time.monotonic(), schedule.prompt_tokens)
        if is_paced:
            self._observe(schedule, results, self.clock() - started)
        return schedule, results

    def _execute(self, schedule: Schedule) -> list[Result]:
        try:
            return self._runner.execute(schedule.to_step())
        except Exception as error:  # nothing of the step has been published, so the worker can go on
            self.backend.wait()  # a broken GPU ends the worker, whose successor takes the requests up
            requests = len({chunk.sequence.request for chunk in schedule.chunks})
            log_failed_step(requests)
            failed = Result(error=f"The model's step failed: {error!r}", among_others=requests > 1)
            return [failed] * len(schedule.chunks)

    def _encode_images(self, scheduler: Scheduler, turn: Turn) -> list[Failure]:
        """Streams wait for the tower about as long as they would for a chunk of a prompt."""
        if self._tower_failure:  # the front end goes by the first worker, which may have had its tower
            message = f"The worker cannot read images, because {self._tower_failure}."
            return [failure for key in scheduler.wanted_images() for failure in scheduler.fail_image(key, message)]
        if (store := self._images) is None:
            return []
        streams = any(sequence.decoding for sequence in scheduler.in_slots)
        seconds = self._pace.spare_seconds if streams else max(_TOWER_SECONDS, self._step_seconds)
        if turn.most_tokens is not None:
            streams, seconds = True, self._lanes.share.step_seconds
        paused = self._batch if scheduler is self.scheduler else self.scheduler
        try:
            store.advance(scheduler.in_slots, paused.in_slots, seconds, streams)
        except Exception as error:
            assert store.encoding
            log_failed_step(1)
            message = f"The vision tower failed: {error!r}"
            return [failure for lane in self._lanes.both for failure in lane.fail_image(store.encoding, message)]
        return []

    def _admit_compiled(self) -> list[Failure]:
        compiled, failures = self._grammars.take() if self._grammars else ([], [])
        for each in compiled:
            self._runner.constraints[each.submit.request] = each.constraints
            self._lanes.of(each.submit).submit(each.submit)
            for choice in each.aborted:
                self._lanes.of(each.submit).abort(each.submit.request, choice)
        return failures

    def _observe(self, schedule: Schedule, results: list[Result], seconds: float) -> None:
        masks: defaultdict[int, float] = defaultdict(float)
        for chunk, result in zip(schedule.chunks, results, strict=True):
            if result.mask_seconds:
                masks[chunk.sequence.request] += result.mask_seconds
        self._step_seconds = seconds
        self._mask_pace.observe(seconds, masks)
        self._pace.observe(seconds, schedule.tokens, schedule.prompt_tokens)

    def _drafter(self, settings: Settings, generator: GeneratorModel) -> Drafter | None:
        most, pinned, precision = most_drafts(settings), settings.speculative_tokens != "auto", self.plan.precision
        if generator.spec.head_in_use:
            tokens, ngrams = generator.drawable(generator.spec), settings.speculative == "auto"
            return HeadDrafter(HeadCosts.of(generator.spec, tokens), tokens, most, pinned, ngrams)
        if generator.draft is None:
            return NgramDrafter(most, pinned) if most else None
        return ModelDrafter(
            weight_bytes(generator.draft.spec, precision) / weight_bytes(generator.spec, precision), most, pinned
        )
