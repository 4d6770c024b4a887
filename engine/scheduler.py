"""Decides which tokens each step computes.

There is no prefill or decode phase: each sequence gets a window of any width under one token budget.
"""

from collections import deque
from dataclasses import dataclass, field

from cache.paged import PagedCache
from cache.table import Copy
from engine.messages import Failure, Output, Submit
from engine.sequence import Drawn, Result, Sequence, Window

_WATERMARK = 0.01  # of a bounded pool: admission leaves it to the running sequences


@dataclass(slots=True)
class Schedule:
    windows: list[Window] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


class Scheduler:
    def __init__(self, cache: PagedCache, max_sequences: int, max_tokens: int) -> None:
        self.cache = cache
        self.running: list[Sequence] = []  # oldest first, and all older than the waiting ones
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._max_sequences = min(max_sequences, max_tokens)
        self._max_tokens = max_tokens

    def submit(self, submit: Submit) -> None:
        self.waiting.append(Sequence.of(submit))

    def abort(self, request: int, choice: int | None = None) -> None:
        for queue in (self.waiting, self.running):
            for sequence in [s for s in queue if s.request == request]:
                rest = [s for s in sequence.followers if choice not in (None, s.choice)]
                if choice not in (None, sequence.choice):
                    sequence.followers = rest
                elif rest:  # the prompt is still wanted, so the next choice takes this one's place
                    sequence.choice, sequence.followers = rest[0].choice, rest[1:]
                else:
                    self.cache.close(sequence.holding)
                    queue.remove(sequence)

    def schedule(self) -> Schedule:
        schedule = Schedule()
        preemptions = self.preemptions
        budget = self._advance_running(schedule)
        if preemptions == self.preemptions:
            self._admit(schedule, budget)
        return schedule

    def commit(self, schedule: Schedule, results: list[Result]) -> tuple[list[Output], list[Failure]]:
        outputs: list[Output] = []
        errors: dict[int, str] = {}
        for window, result in zip(schedule.windows, results, strict=True):
            if result.error is None:
                outputs += self._commit_window(window, result)
            else:
                errors[window.sequence.request] = result.error
        for request in errors:
            self.abort(request)
        return outputs, schedule.failures + [Failure(request, message) for request, message in errors.items()]

    def _advance_running(self, schedule: Schedule) -> int:
        """Gives each running sequence a window, oldest first, and returns what is left of the token budget."""
        budget = self._max_tokens
        while (place := len(schedule.windows)) < (seats := min(len(self.running), self._max_sequences)):
            sequence = self.running[place]
            # A long prompt leaves one token for each sequence behind it.
            window = self._next_window(sequence, budget - (seats - place - 1))
            alone = len(self.running) == 1
            if self._add(schedule, window, insist=alone):
                budget -= window.end - window.start
            elif alone:
                self._fail_for_memory(schedule, sequence)
            else:
                self._preempt_newest()
        return budget

    def _admit(self, schedule: Schedule, budget: int) -> None:
        spare = int((self.cache.pool.capacity or 0) * _WATERMARK)
        while self.waiting and budget and len(self.running) < self._max_sequences:
            sequence, alone = self.waiting[0], not self.running
            sequence.computed = self.cache.open(sequence.holding, sequence.tokens, sequence.reusable)
            window = self._next_window(sequence, budget)
            fits = alone or self.cache.has_room(sequence.holding, len(sequence.tokens), spare)
            if fits and self._add(schedule, window, insist=alone):
                self.running.append(self.waiting.popleft())
                budget -= window.end - window.start
                if sequence.cached_tokens is None:
                    sequence.cached_tokens = sequence.computed
            elif alone:
                self._fail_for_memory(schedule, sequence)
            else:
                self.cache.close(sequence.holding)
                return

    def _next_window(self, sequence: Sequence, budget: int) -> Window:
        return Window(sequence, sequence.computed, min(len(sequence.tokens), sequence.computed + budget))

    def _add(self, schedule: Schedule, window: Window, insist: bool) -> bool:
        fits = self.cache.extend(window.sequence.holding, window.start, window.end, schedule.copies, insist)
        if fits:
            schedule.windows.append(window)
        return fits

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self.cache.close(sequence.holding)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _fail_for_memory(self, schedule: Schedule, sequence: Sequence) -> None:
        message = f"The system has no memory for the KV cache of a sequence of {len(sequence.tokens)} tokens."
        schedule.failures.append(Failure(sequence.request, message))
        self.abort(sequence.request)

    def _commit_window(self, window: Window, result: Result) -> list[Output]:
        sequence = window.sequence
        sequence.prompt_logprobs += result.prompt_logprobs
        sequence.computed = window.end
        self.cache.commit(sequence.holding, sequence.tokens, sequence.computed)
        if not window.reaches_end:
            return []
        first = sequence.generated == 0
        outputs = [self._append(s, result.drawn.get(s) or Drawn()) for s in [sequence, *self._fork(sequence)]]
        if first:
            outputs[0].cached_tokens = sequence.cached_tokens
            if sequence.sampling.prompt_logprobs is not None:
                outputs[0].prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        return outputs

    def _fork(self, leader: Sequence) -> list[Sequence]:
        """Starts the other choices on the leader's blocks, which are copied only when someone writes to them."""
        followers, leader.followers = leader.followers, []
        for follower in followers:
            follower.tokens, follower.computed = leader.tokens.copy(), leader.computed
            follower.holding = self.cache.fork(leader.holding)
        if followers:
            behind = self.running.index(leader) + 1
            self.running[behind:behind] = followers
        return followers

    def _append(self, sequence: Sequence, drawn: Drawn) -> Output:
        sequence.tokens += drawn.tokens
        if finish := sequence.finish:
            self.cache.close(sequence.holding)
            self.running.remove(sequence)
        logprobs = None if sequence.sampling.logprobs is None else drawn.logprobs
        return Output(sequence.request, sequence.choice, drawn.tokens, finish, logprobs)
