"""Decides which tokens each step computes.

There is no prefill or decode phase: each sequence gets a chunk of any width under one token budget.
`FairQueue` ranks the sequences. The first always advances, and the last is the one to be preempted.
"""

import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cache.paged import PagedCache
from cache.table import Copy, RefusalError
from engine.execution.step import Drawn, Result, StepInput
from engine.messages import Failure, Image, Output, Submit
from engine.scheduling.fair_queue import FairQueue
from engine.scheduling.sequence import Chunk, Sequence

_WATERMARK = 0.01  # of a bounded pool: admission leaves it to the running sequences


@dataclass(slots=True)
class Schedule:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    prompt_tokens: int = 0  # those of its tokens that are read in chunks, recomputed ones included
    overran: bool = False  # one chunk may exceed the budget, to take a whole image

    @property
    def tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)

    def to_step(self) -> StepInput:
        return StepInput(self.copies, [chunk.to_work() for chunk in self.chunks])


class Drafter(Protocol):
    def propose(self, sequence: Sequence, room: int, sequences: int) -> list[int]:
        """At most `room` guesses at the sequence's next tokens, in a step of this many sequences."""


class Scheduler:
    def __init__(
        self,
        cache: PagedCache,
        max_sequences: int,
        max_tokens: int,
        drafter: Drafter | None = None,
        encoded_images: Container[bytes] = (),
        adapter_digests: Mapping[int, bytes] | None = None,
        lower: "Scheduler | None" = None,
    ) -> None:
        """`encoded_images` holds, at each moment, the keys of the images whose features are there.

        `adapter_digests` name the adapters in the blocks' hashes, where blocks outlast the adapters' order. The
        sequences of `lower`, which has the same cache, give their blocks up before any of this scheduler's waits.
        """
        self.cache = cache
        self._lower = lower
        self._max_sequences = min(max_sequences, max_tokens)
        self.running: list[Sequence] = []  # by rank; any beyond the slots keep their blocks and pause
        self.waiting = FairQueue(cache, self._max_sequences)
        self.preemptions = self.draft_tokens = self.accepted_draft_tokens = 0
        self._encoded_images = encoded_images
        self._adapter_digests = adapter_digests
        self._drafter = drafter
        self._max_tokens = self._prompt_room = max_tokens
        self._gives_way = False  # in this step, to a lane that may hold blocks too

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def in_slots(self) -> list[Sequence]:
        return self.running[: self._max_sequences]

    def wanted_images(self) -> dict[bytes, Image]:
        """The next of each sequence in a slot, by rank."""
        return dict(filter(None, (each.next_image for each in self.in_slots)))

    def fail_image(self, key: bytes, message: str) -> list[Failure]:
        """Ends the requests that wait for its features."""
        waiting = [s for s in self.in_slots if (image := s.next_image) and image[0] == key]
        requests = {sequence.request for sequence in waiting}
        for request in requests:
            self.abort(request)
        return [Failure(request, message) for request in requests]

    def submit(self, submit: Submit) -> None:
        for sequence in Sequence.of(submit, self._adapter_digests):
            self.waiting.add(sequence)

    def abort(self, request: int, choice: int | None = None) -> None:
        for queue in (self.waiting, self.running):
            for sequence in [s for s in queue if s.request == request]:
                rest = [s for s in sequence.followers if choice not in (None, s.choice)]
                if choice not in (None, sequence.choice):
                    sequence.followers = rest
                elif rest:  # the prompt is still wanted, so the next choice takes this one's place
                    sequence.choice, sequence.followers = rest[0].choice, rest[1:]
                elif queue is self.running:
                    self._end(sequence)
                else:
                    self.cache.close(sequence.tables)  # open if it was refused as it was being admitted
                    self.waiting.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of this lane, as if it had ended."""
        if sequence in self.running:
            self._end(sequence)
        else:
            self.waiting.remove(sequence)
            self.waiting.end_turn(sequence.caller.tenant)

    def schedule(
        self, prompt_allowance: int | None = None, resting: Container[int] = (), most_tokens: int | None = None
    ) -> Schedule:
        """While any sequence is decoding, prompts get at most `prompt_allowance` tokens of the budget.

        The `resting` requests keep their slots and their blocks, but get no chunk. `most_tokens` is the budget of a
        short step between those of a higher lane, whose sequences may hold the blocks that this one's lack.
        """
        self._gives_way = most_tokens is not None
        for sequence in self.running:
            if sequence.tables.fetching and self.cache.fetched(sequence.tables):
                self._open(sequence)
                self._fetch(sequence)  # what it waited behind, or what turned out damaged, may leave more to read
                sequence.note_hit()
        paced = any(sequence.decoding for sequence in self.running)
        self._prompt_room = prompt_allowance if paced and prompt_allowance else self._max_tokens
        schedule = Schedule()
        preemptions = self.preemptions
        self.waiting.sort(self.running)
        if self.waiting.contested:
            self._claim_share()
        budget = self._advance_running(schedule, resting, most_tokens or self._max_tokens)
        if preemptions == self.preemptions:
            self._admit(schedule, budget)
        for chunk in schedule.chunks:
            self.cache.use_spare_blocks(chunk.sequence.tables, schedule.copies)
        return schedule

    def commit(self, schedule: Schedule, results: list[Result]) -> tuple[list[Output], list[Failure]]:
        outputs: list[Output] = []
        errors: dict[int, Failure] = {}
        for chunk, result in zip(schedule.chunks, results, strict=True):
            if result.error is None:
                outputs += self._commit_chunk(chunk, result)
            else:
                request = chunk.sequence.request
                errors[request] = Failure(request, result.error, result.callers_fault, result.among_others)
        for request in errors:
            self.abort(request)
        return outputs, schedule.failures + list(errors.values())

    def _claim_share(self) -> None:
        """Starts one waiting sequence ahead of other tenants' running ones, which might leave it nothing for long."""
        running, slots = self.running, self._max_sequences
        sequence = self.waiting.first(running, without=self._reading_tenants())
        if sequence is None or all(other.caller.tenant == sequence.caller.tenant for other in running):
            return
        if len(running) >= slots and not self.waiting.outranks(sequence, running, slots - 1):
            return
        self._open(sequence)
        while not self._has_room(sequence):
            if not self.waiting.may_preempt(sequence, running):
                self.cache.close(sequence.tables)
                return
            self._preempt_last()
        self._fetch(sequence)
        self._start(sequence)
        self.waiting.sort(running)

    def _advance_running(self, schedule: Schedule, resting: Container[int], budget: int) -> int:
        """Gives each running sequence that has a slot a chunk, and returns what is left of the token budget."""
        most_slots = min(self._max_sequences, budget)
        rested = 0
        unserved = self._reading_tenants()
        while (place := len(schedule.chunks) + rested) < (slots := min(len(self.running), most_slots)):
            sequence = self.running[place]
            if sequence.request in resting:
                rested += 1
                continue
            room = budget - (slots - place - 1)  # leaves one token for each sequence behind this one
            if unserved and not sequence.decoding:  # tenants split the prompt tokens, each for its first prompt
                part = min(room, self._prompt_room - schedule.prompt_tokens) // len(unserved)
                room = max(1, part) if sequence.caller.tenant in unserved else 1
            chunk = self._next_chunk(schedule, sequence, room)
            if chunk.start == chunk.end:  # it waits for an image or for the disk
                rested += 1
                continue
            if self._drafter is not None and sequence.decoding:
                most = min(room, sequence.sampling.max_tokens - sequence.generated) - 1
                chunk.drafts = self._drafter.propose(sequence, most, slots)
            try:
                if self._add(schedule, chunk, alone=len(self.running) == 1 and not self._gives_way):
                    budget -= min(room, chunk.end - chunk.start)
                    if not sequence.decoding:
                        unserved.discard(sequence.caller.tenant)
                else:
                    self._preempt_last()
            except RefusalError as refusal:
                self._fail(schedule, sequence, refusal)
        return budget

    def _admit(self, schedule: Schedule, budget: int) -> None:
        while budget and len(self.running) < self._max_sequences and schedule.prompt_tokens < self._prompt_room:
            if (sequence := self.waiting.first(self.running)) is None:
                return
            alone = not (self.running or self._gives_way)
            self._open(sequence)
            fits = (alone and not self._can_reclaim) or self._has_room(sequence) or alone
            if any(other.computes_next_block_of(sequence) for other in schedule.chunks):
                fits = False  # a step later, that block is a hit
            if fits:
                self._fetch(sequence)
            chunk = self._next_chunk(schedule, sequence, budget)
            try:
                if not (fits and (chunk.start == chunk.end or self._add(schedule, chunk, alone))):
                    self.cache.close(sequence.tables)
                    return
            except RefusalError as refusal:
                self._fail(schedule, sequence, refusal)
                continue
            self._start(sequence)
            budget -= min(budget, chunk.end - chunk.start)

    def _reading_tenants(self) -> set[str]:
        return {
            sequence.caller.tenant for sequence in self.in_slots if not (sequence.decoding or sequence.tables.fetching)
        }

    def _has_room(self, sequence: Sequence) -> bool:
        spare = int((self.cache.pool.capacity or 0) * _WATERMARK)
        while not self.cache.has_room(sequence.tables, len(sequence.tokens), spare):
            if not self._reclaim():
                return False
        return True

    @property
    def _can_reclaim(self) -> bool:
        return self._lower is not None and bool(self._lower.running)

    def _reclaim(self) -> bool:
        if not (self._lower and self._can_reclaim):
            return False
        self._lower._preempt_last()
        return True

    def _open(self, sequence: Sequence) -> None:
        sequence.computed = self.cache.open(sequence.tables, sequence.tokens, sequence.reusable)

    def _fetch(self, sequence: Sequence) -> None:
        if self.cache.fetch(sequence.tables):
            sequence.computed = 0

    def _start(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.started = sequence.started or time.monotonic()
        sequence.note_hit()

    def _end(self, sequence: Sequence) -> None:
        self.cache.close(sequence.tables)
        self.running.remove(sequence)
        self.waiting.end_turn(sequence.caller.tenant)

    def _next_chunk(self, schedule: Schedule, sequence: Sequence, budget: int) -> Chunk:
        if sequence.tables.fetching:
            return Chunk(sequence, 0, 0)
        budget = min(budget, max(1, self._prompt_room - schedule.prompt_tokens))
        start, end = sequence.computed, min(len(sequence.tokens), sequence.computed + budget)
        if sequence.images and not sequence.decoding:
            end = sequence.images.chunk_end(start, end, self._encoded_images, not schedule.overran)
            schedule.overran |= end > start + budget
        return Chunk(sequence, start, end)

    def _add(self, schedule: Schedule, chunk: Chunk, alone: bool) -> bool:
        """Finds blocks for the chunk. Drafts never push anyone out, and a sequence that is alone cannot wait."""
        tables = chunk.sequence.tables
        if not (chunk.drafts and self.cache.extend(tables, chunk.start, chunk.end, schedule.copies)):
            chunk.drafts = []
            while not self.cache.extend(
                tables, chunk.start, chunk.end, schedule.copies, alone and not self._can_reclaim
            ):
                if self._reclaim():
                    continue
                if alone:
                    raise RefusalError(f"the system has no memory for the blocks of {chunk.end} tokens")
                return False
        schedule.chunks.append(chunk)
        if not chunk.sequence.decoding:
            schedule.prompt_tokens += chunk.end - chunk.start
        return True

    def _preempt_last(self) -> None:
        sequence = self.running.pop()
        self.cache.close(sequence.tables)
        self.waiting.add(sequence)
        self.preemptions += 1

    def _fail(self, schedule: Schedule, sequence: Sequence, refusal: RefusalError) -> None:
        request = sequence.request
        message = f"The KV cache refused the row of request {request}, choice {sequence.choice}: {refusal}."
        schedule.failures.append(Failure(request, message))
        schedule.chunks = [chunk for chunk in schedule.chunks if chunk.sequence.request != request]
        self.abort(request)

    def _commit_chunk(self, chunk: Chunk, result: Result) -> list[Output]:
        """Each sequence keeps its own accepted drafts. The cache rolls the rest back."""
        sequence, first, reaches_end = chunk.sequence, chunk.sequence.generated == 0, chunk.reaches_end
        drawn = result.drawn.get(sequence.choice) or Drawn()
        accepted = max(0, len(drawn.tokens) - 1)
        self.draft_tokens += len(chunk.drafts)
        self.accepted_draft_tokens += accepted
        sequence.prompt_logprobs += result.prompt_logprobs
        sequence.last_guesses = accepted, min(len(chunk.drafts), accepted + 1)
        sequence.extend(drawn.tokens)
        sequence.computed = chunk.known_end + accepted
        self.cache.commit(sequence.tables, sequence.tokens, sequence.computed)
        if not reaches_end:
            return []
        choices = [sequence, *self._fork(sequence, result)]
        outputs = [self._report(each, result.drawn.get(each.choice) or Drawn()) for each in choices]
        if first:
            outputs[0].cached_tokens, outputs[0].started = sequence.cached_tokens, sequence.started
            if sequence.sampling.prompt_logprobs is not None:
                outputs[0].prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        return outputs

    def _fork(self, leader: Sequence, result: Result) -> list[Sequence]:
        """Starts the other choices on the leader's blocks, which are copied only when someone writes to them."""
        followers, leader.followers = leader.followers, []
        for follower in followers:
            follower.tokens = follower.tokens.copy()  # until now, the prompt that all share
            follower.extend((result.drawn.get(follower.choice) or Drawn()).tokens)
            follower.computed, follower.tables = leader.computed, self.cache.fork(leader.tables)
        if followers:
            behind = self.running.index(leader) + 1
            self.running[behind:behind] = followers
        return followers

    def _report(self, sequence: Sequence, drawn: Drawn) -> Output:
        if finish := "stop" if drawn.complete else sequence.finish:
            self._end(sequence)
        logprobs = None if sequence.sampling.logprobs is None else drawn.logprobs
        return Output(sequence.request, sequence.choice, drawn.tokens, finish, logprobs)
