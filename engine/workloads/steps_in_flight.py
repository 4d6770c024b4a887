"""Keeps steps in flight, so that the host prepares one while the device runs another.

    host     | schedule, launch 2 | collect 1 ..... | draw 2 | schedule, launch 3 | collect 2 ..... | draw 3 |
    device   | step 1 ............................ | step 2 ...................................... | step 3 ...

With one stage on the CPU, a launch is the work itself, and each step is collected before the next is scheduled. With
several stages, a launch is the first stage's work, and there is a step in flight for each stage.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from engine.execution.executor import Executor
from engine.execution.launched_step import Constraints, LaunchedStep
from engine.execution.runner import Runner
from engine.execution.step import WorkResult
from engine.messages import Failure, Output
from engine.scheduling.batch_share import WorkerTurn
from engine.scheduling.lanes import Lanes
from engine.scheduling.scheduler import Schedule
from engine.workloads.interface import Clock, log_failed_step


class EndedStep(NamedTuple):
    """A step that has been collected and committed."""

    turn: WorkerTurn
    schedule: Schedule
    results: list[WorkResult]
    outputs: list[Output]
    failures: list[Failure]
    seconds: float  # that it took itself, without its wait behind earlier steps
    monotonic_start: float


@dataclass(slots=True)
class _Flight:
    """A step between its launch and its commit."""

    turn: WorkerTurn
    schedule: Schedule
    started: float
    monotonic_start: float
    launched: LaunchedStep | None = None  # None if it has no chunks, or has failed
    failure: WorkResult | None = None  # the result of each of its chunks, once it has failed


class StepsInFlight:
    """Launches steps, and collects and commits them in the same order. All in flight are of one lane."""

    def __init__(
        self, lanes: Lanes, runner: Runner, executor: Executor, constraints: Constraints, clock: Clock
    ) -> None:
        self.overlap = executor.overlap
        self._lanes = lanes
        self._runner = runner
        self._executor = executor
        self._constraints = constraints
        self._clock = clock
        self._flights: deque[_Flight] = deque()
        self._last_end = float("-inf")

    @property
    def turn(self) -> WorkerTurn | None:
        """Whose the steps in flight are, or None if there are none."""
        return self._flights[0].turn if self._flights else None

    def collect_drafts(self) -> list[EndedStep]:
        """Collects a step with drafts where tokens are handed on, since only its results say where sequences go on.

        The whole batch waits for that. To leave those sequences out would make two batches that each take every
        other step.
        """
        if self.overlap.hands_on_tokens and self._flights and self._flights[-1].schedule.has_drafts:
            return self.collect_all()
        return []

    def launch(self, turn: WorkerTurn, schedule: Schedule) -> list[EndedStep]:
        """Launches a step, and returns the steps that it had to collect to keep within the executor's number."""
        flights = self._flights
        before = flights[-1].launched if flights else None
        flight = _Flight(turn, schedule, self._clock(), time.monotonic())
        if not schedule.chunks:  # so all that could go on is waiting for results
            return [*self._collect_down_to(len(flights) - 1), self._end(flight)]
        try:
            flight.launched = self._runner.launch(schedule.to_step(), before)
        except Exception as error:
            self._fail(flight, error)
        most = self.overlap.steps
        if self.overlap.hands_on_tokens:  # its draws depend on what the step before it has drawn
            ended = self._collect_down_to(most - 2)
            self._draw(flight)
        else:
            self._draw(flight)
            ended = self._collect_down_to(most - 2)
        flights.append(flight)
        if most == 1 or flight.failure:
            return ended + self.collect_all()
        self._lanes.for_turn(turn).run_ahead(schedule, self.overlap.hands_on_tokens)
        return ended

    def collect_all(self) -> list[EndedStep]:
        return self._collect_down_to(0)

    def _draw(self, flight: _Flight) -> None:
        if launched := flight.launched:
            try:
                launched.draw(self._constraints, flight.schedule.updated(launched.works), flight.schedule.void)
            except Exception as error:
                self._fail(flight, error)

    def _collect_down_to(self, left: int) -> list[EndedStep]:
        ended = []
        while len(self._flights) > max(0, left):
            ended.append(self._end(self._flights.popleft()))
        return ended

    def _end(self, flight: _Flight) -> EndedStep:
        """Waits for the step's results, and commits them."""
        schedule = flight.schedule
        results: list[WorkResult] = []
        device_seconds = None
        if launched := flight.launched:
            try:
                results = launched.collect(schedule.void)
                device_seconds = launched.device_seconds
            except Exception as error:
                self._fail(flight, error)
        if flight.failure:
            results = [flight.failure] * len(schedule.chunks)

        now = self._clock()
        seconds = now - max(flight.started, self._last_end) if device_seconds is None else device_seconds
        self._last_end = now

        scheduler = self._lanes.for_turn(flight.turn)
        outputs, failures = scheduler.commit(schedule, results)
        for failure in failures:
            self._lanes.abort(failure.request)  # one of its choices may be in the other lane
        if flight.failure and any(chunk.is_passed for chunk in schedule.chunks):
            scheduler.start_over()
        if schedule.chunks:
            self._executor.note_commit()
        return EndedStep(flight.turn, schedule, results, outputs, failures, seconds, flight.monotonic_start)

    def _fail(self, flight: _Flight, error: Exception) -> None:
        """Makes the exception that is being handled the result of every chunk of the step. The worker goes on."""
        self._executor.wait()  # a broken GPU or a lost stage ends the worker, whose successor takes the requests up
        requests = len({chunk.sequence.request for chunk in flight.schedule.chunks})
        log_failed_step(requests)
        flight.launched = None
        flight.failure = WorkResult(error=f"The model's step failed: {error!r}", among_others=requests > 1)
