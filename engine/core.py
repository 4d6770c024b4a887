"""The worker's engine: hands each message to the workload that it is for, and steps the workloads together."""

import time
from collections.abc import Callable
from typing import Any

from cache.pool import BlockPool
from cache.storage import SlabStorage
from config.logs import startup_warnings
from config.settings import Settings
from engine.execution.executor import Executor
from engine.kernels.interface import Backend
from engine.messages import Abort, Command, Embed, MapBlocks, Ready, ResetCache, Start, Stats, Step, Submit
from engine.scheduling.batch_share import BatchShare
from engine.scheduling.scheduler import Scheduler
from engine.startup.planning import MemoryPlan
from engine.workloads.generation import GenerationWorkload
from engine.workloads.interface import Clock, StepReport
from engine.workloads.loading import load_workloads
from engine.workloads.vision import MissingTower, VisionWorkload


class Engine:
    """Runs whichever workloads a `Start` message asks for, and shares the time between interactive and batch work."""

    def __init__(
        self,
        settings: Settings,
        start: Start,
        wake: Callable[[], object] = lambda: None,
        clock: Clock = time.perf_counter,
    ) -> None:
        """Another thread calls `wake` when a step has work to do although the engine is not busy.

        `clock` times the steps. That decides when a token is computed, and never which.
        """
        self.workloads = load_workloads(settings, start, wake, clock)
        self._in_order = self.workloads.in_order()
        self._share = BatchShare(self.workloads.plan.step_tokens)
        self._clock = clock
        self._dropped_blocks: list[int] = []  # for each ResetCache that the next step answers
        self._map_wanted = False

    @property
    def busy(self) -> bool:
        """Whether there is work for a step, without a new message or a call of `wake`."""
        return self._has_interactive_work() or self._has_batch_work()

    @property
    def compiling(self) -> bool:
        """Whether another thread is compiling a request's grammar."""
        generation = self.workloads.generation
        return generation is not None and generation.compiling > 0

    @property
    def progress(self) -> int:
        """A count that grows layer by layer within a step. Any thread may read it."""
        return sum(workload.progress for workload in self._in_order)

    def receive(self, message: Command) -> None:
        """Takes a message in. Whatever answers it comes with a later step."""
        match message:
            case Submit():
                self.generation.submit(message)
            case Embed():
                assert self.workloads.embedding
                self.workloads.embedding.submit(message)
            case Abort():
                self._abort(message)
            case ResetCache():
                self._dropped_blocks.append(self._reset_cache())
            case MapBlocks():
                self._map_wanted = True

    def step(self) -> Step:
        """Gives each workload one step, all of interactive work or all of batch work, and returns the outcome.

        On a GPU, generation's step is still running when this returns, and its outcome comes with the next.
        """
        generation = self.workloads.generation
        report = StepReport()
        if generation:
            report.failures += generation.admit_compiled()

        turn = self._share.next_turn(self._has_interactive_work(), self._has_batch_work())
        in_flight = generation.turn_in_flight if generation else None
        started = self._clock()
        if generation and in_flight and in_flight != turn:  # each turn is charged for its own steps alone
            turn = in_flight
            generation.finish(report)
        else:
            for workload in self._in_order:
                workload.run(turn, report)
            if generation and (turn.is_short or self._embedding_requests()):  # which are sized by their own times
                generation.finish(report)
        if generation and generation.turn_in_flight and not report.tokens:
            return self._step_message(report)  # it has only launched a step, which says nothing of a step's length
        self._share.observe(turn, self._clock() - started, report.tokens, self._has_batch_work(), report.promoted)

        if generation and not (report.tokens or turn.is_short or self._embedding_requests()):
            generation.wait_for_disk(turn)  # or the loop would spin
        return self._step_message(report)

    def ready(self) -> Ready:
        """The message that tells the front end what has been loaded."""
        workloads = self.workloads
        stats = self.stats()
        stats.disk_pending_blocks = 0  # nothing has been computed that a stop should wait for
        return Ready(
            max_model_len=workloads.plan.max_model_len,
            cache=self.cache_fields(),
            stats=stats,
            memory=workloads.plan.memory_fields(),
            warnings=startup_warnings(),
            machine=workloads.machine,
            tower_failure=workloads.vision.reason if isinstance(workloads.vision, MissingTower) else None,
            maps_weights=bool(workloads.generation) and any(device.maps_weights for device in self.plan.devices),
        )

    def cache_fields(self) -> dict[str, Any]:
        """The fields of the kv_cache_ready event, with the sizes that the pool really has."""
        fields = self.workloads.plan.cache_fields()
        if self.workloads.generation:
            fields |= {"blocks": self.pool.capacity, "slab_blocks": self.pool.slab_blocks}
        return fields

    def stats(self) -> Stats:
        """The gauges and counters of all the workloads. An embedding request counts as waiting until it ends."""
        if generation := self.workloads.generation:
            stats = generation.stats(batch_work_pauses=self._has_interactive_work())
        else:
            stats = Stats(attention_launches=dict(self.backend.launches))
        stats.waiting += self._embedding_requests()
        return stats

    @property
    def backend(self) -> Backend:
        return self.workloads.backend

    # The rest of the public properties exist only in an engine that generates. Benchmarks and tests look in by them.

    @property
    def generation(self) -> GenerationWorkload:
        assert self.workloads.generation, "this worker has no model that generates"
        return self.workloads.generation

    @property
    def plan(self) -> MemoryPlan:
        return self.generation.components.plan

    @property
    def pool(self) -> BlockPool:
        return self.generation.cache.pool

    @property
    def executor(self) -> Executor:
        return self.generation.components.executor

    @property
    def storage(self) -> SlabStorage:
        """That of a model in one stage."""
        storage = self.executor.storage
        assert isinstance(storage, SlabStorage)
        return storage

    @property
    def scheduler(self) -> Scheduler:
        """The scheduler of interactive requests."""
        return self.generation.lanes.interactive

    def _has_interactive_work(self) -> bool:
        return any(workload.has_interactive_work for workload in self._in_order)

    def _has_batch_work(self) -> bool:
        return any(workload.has_batch_work for workload in self._in_order)

    def _embedding_requests(self) -> int:
        return self.workloads.embedding.requests if self.workloads.embedding else 0

    def _abort(self, abort: Abort) -> None:
        if self.workloads.generation:
            self.workloads.generation.abort(abort.request, abort.choice)
        if self.workloads.embedding:
            self.workloads.embedding.abort(abort.request)

    def _reset_cache(self) -> int:
        """Forgets the cached prefixes and images, and returns how many blocks that dropped."""
        workloads = self.workloads
        if isinstance(workloads.vision, VisionWorkload):
            workloads.vision.reset_cache()
        return workloads.generation.cache.reset() if workloads.generation else 0

    def _step_message(self, report: StepReport) -> Step:
        """Puts a step's outcome together with the answers to the messages that came before it."""
        generation = self.workloads.generation
        step = Step(
            outputs=report.outputs,
            failures=report.failures,
            stats=self.stats(),
            embedded=report.embedded,
            dropped_blocks=self._dropped_blocks,
        )
        self._dropped_blocks = []
        if self._map_wanted:
            step.block_map = self.pool.states() if generation else b""
            self._map_wanted = False
        if generation and generation.disk:
            step.disk_failure = generation.disk.catalog.failure
        return step
