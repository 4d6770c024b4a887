"""Generates text: takes requests in, and in each step schedules chunks, runs the model and commits its tokens."""

import time
from collections import defaultdict

from cache.disk.tiered import TieredCache
from engine.execution.runner import Runner
from engine.execution.step import WorkResult
from engine.messages import Failure, Stats, Submit
from engine.scheduling.batch_share import WorkerTurn
from engine.scheduling.lanes import Lanes
from engine.scheduling.pacing import MaskPace, PromptPace, PromptRate
from engine.scheduling.scheduler import Schedule, Scheduler
from engine.startup.components import Components
from engine.structured.compiler import GrammarCompiler
from engine.structured.constraint import Constraint
from engine.workloads.interface import Clock, StepReport, Workload
from engine.workloads.steps_in_flight import EndedStep, StepsInFlight

_DISK_SECONDS = 0.01  # between two looks at new messages, while every sequence waits for the disk


class GenerationWorkload(Workload):
    """The generator's sequences, from their arrival to their last token."""

    def __init__(
        self,
        components: Components,
        lanes: Lanes,
        runner: Runner,
        grammars: GrammarCompiler | None,
        prompt_pace: PromptPace,
        clock: Clock,
    ) -> None:
        self.components = components
        self.cache = components.cache
        self.disk = self.cache if isinstance(self.cache, TieredCache) else None
        self.lanes = lanes
        self.runner = runner
        self._grammars = grammars
        self._constraints: dict[int, dict[int, Constraint]] = {}  # by request and choice
        self._prompt_pace = prompt_pace
        self._mask_pace = MaskPace()
        self._prompt_rate = PromptRate()
        self._steps = StepsInFlight(lanes, runner, components.executor, self._constraints, clock)

    @property
    def has_interactive_work(self) -> bool:
        turn = self._steps.turn
        return self.lanes.interactive.busy or (turn is not None and not turn.is_batch)

    @property
    def has_batch_work(self) -> bool:
        turn = self._steps.turn
        return self.lanes.batch.busy or (turn is not None and turn.is_batch)

    @property
    def turn_in_flight(self) -> WorkerTurn | None:
        """Whose the steps are that have been launched and not collected. No other turn may begin before they are."""
        return self._steps.turn

    @property
    def compiling(self) -> int:
        """How many requests wait for their grammars, and so are in neither lane yet."""
        return 0 if self._grammars is None else len(self._grammars)

    @property
    def progress(self) -> int:
        return self.components.executor.progress

    def submit(self, submit: Submit) -> None:
        if submit.sampling.is_constrained:
            assert self._grammars is not None
            self._grammars.submit(submit)
        else:
            self.lanes.for_request(submit).submit(submit)

    def abort(self, request: int, choice: int | None) -> None:
        self.lanes.abort(request, choice)
        if self._grammars:
            self._grammars.abort(request, choice)

    def admit_compiled(self) -> list[Failure]:
        """Queues the requests whose grammars are ready, and returns those whose grammars cannot be compiled."""
        if not self._grammars:
            return []
        compiled, failures = self._grammars.take()
        for compilation in compiled:
            submit = compilation.submit
            self._constraints[submit.request] = compilation.constraints
            lane = self.lanes.for_request(submit)
            lane.submit(submit)
            for choice in compilation.aborted:
                lane.abort(submit.request, choice)
        return failures

    def run(self, turn: WorkerTurn, report: StepReport) -> None:
        """Launches a step, and reports on those that have ended: this one on the CPU, and otherwise earlier ones."""
        self._report(self._steps.collect_drafts(), report)
        schedule = self._schedule(self.lanes.for_turn(turn), turn)
        self._report(self._steps.launch(turn, schedule), report)

    def finish(self, report: StepReport) -> None:
        """Waits for every step in flight, and reports on them."""
        self._report(self._steps.collect_all(), report)

    def wait_for_disk(self, turn: WorkerTurn) -> None:
        """Waits a moment for blocks from the disk, if a sequence of this turn is held up by them."""
        if self.disk and any(sequence.tables.fetching for sequence in self.lanes.for_turn(turn).running):
            self.disk.reader.wait(_DISK_SECONDS)

    def stats(self, batch_work_pauses: bool) -> Stats:
        """The gauges and counters of generation. Batch work that pauses for interactive work counts as waiting."""
        lanes = self.lanes.both
        pool = self.cache.pool
        running = len(self.lanes.interactive.running if batch_work_pauses else self.lanes.batch.running)
        sequences = sum(len(lane.running) + len(lane.waiting) for lane in lanes)
        stats = Stats(
            running=running,
            waiting=sequences - running + self.compiling,
            used_blocks=pool.used,
            cached_blocks=pool.cached,
            slabs=pool.slabs,
            preemptions=sum(lane.preemptions for lane in lanes),
            draft_tokens=sum(lane.draft_tokens for lane in lanes),
            accepted_draft_tokens=sum(lane.accepted_draft_tokens for lane in lanes),
            attention_launches=self.components.executor.launches,
            prompt_tokens_per_second=self._prompt_rate.at(time.monotonic()),
        )
        if disk := self.disk:
            stats.disk_pending_blocks = disk.writer.pending  # first, so that with none pending the rest is final
            stats.disk_blocks = len(disk.catalog)
            stats.disk_bytes = disk.catalog.bytes
            stats.disk_written_blocks = disk.writer.written
            stats.disk_read_blocks = disk.reader.read
        return stats

    def _schedule(self, scheduler: Scheduler, turn: WorkerTurn) -> Schedule:
        """Chooses the step's chunks. A short turn has a budget of its own, and takes no part in the pacing."""
        if turn.is_short:
            return scheduler.schedule(most_tokens=turn.most_tokens)
        resting = self._mask_pace.resting([sequence.request for sequence in scheduler.in_slots])
        return scheduler.schedule(self._prompt_pace.allowance, resting, overlap=self._steps.overlap)

    def _report(self, steps: list[EndedStep], report: StepReport) -> None:
        """Adds the steps' outcomes to the report, and their times to the pacing."""
        for step in steps:
            schedule = step.schedule
            tokens = schedule.tokens
            report.outputs += step.outputs
            report.failures += step.failures
            report.tokens += tokens
            # An empty schedule beside a real step only says that everyone was waiting for that.
            if not schedule.chunks and (report.tokens or self._steps.turn):
                continue
            self._prompt_rate.observe(step.monotonic_start, time.monotonic(), schedule.prompt_tokens)
            if not step.turn.is_short:
                self._mask_pace.observe(step.seconds, _mask_seconds(schedule, step.results))
                self._prompt_pace.observe(step.seconds, tokens, schedule.prompt_tokens)
            report.promoted = self.lanes.end_turn(step.turn, schedule)
        if steps and self._constraints:
            self._drop_ended_constraints()

    def _drop_ended_constraints(self) -> None:
        live = {sequence.request for lane in self.lanes.both for sequence in (*lane.running, *lane.waiting)}
        for request in self._constraints.keys() - live:
            del self._constraints[request]


def _mask_seconds(schedule: Schedule, results: list[WorkResult]) -> dict[int, float]:
    """The time that each constrained request spent on its masks in a step."""
    seconds: defaultdict[int, float] = defaultdict(float)
    for chunk, result in zip(schedule.chunks, results, strict=True):
        if result.mask_seconds:
            seconds[chunk.sequence.request] += result.mask_seconds
    return seconds
