"""A made-up model for scheduler tests. Its cache holds a fingerprint of each token's whole prefix."""

import math
import pickle
import random
import time
from collections import Counter
from itertools import accumulate

from cache.disk.files import BlockFiles
from cache.disk.tiered import TieredCache
from cache.layout import BLOCK_TOKENS, AttentionKind, CompressedKind, RecurrentKind, RollingKind, lay_out
from cache.paged import PagedCache
from cache.pool import BlockPool
from engine.execution.step import Drawn, WorkResult
from engine.messages import Caller, Submit
from engine.sampling import Logprob, Sampling
from engine.scheduling.scheduler import Scheduler
from engine.token_lists import TokenBias, TokenSet

FULL = AttentionKind(64)
PAYLOAD = 8192


def make_sampling(logit_bias=None, stop_token_ids=(), temperature=0.0, **fields):
    return Sampling(
        temperature=temperature,
        logit_bias=TokenBias.of(logit_bias or {}),
        stop_token_ids=TokenSet.of(stop_token_ids),
        **fields,
    )


def fingerprints(tokens, scope=b""):
    """They differ by scope, so that reading another scope's block shows."""
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=int.from_bytes(scope)))[1:]


def next_token(fingerprint, choice):
    return hash((fingerprint, choice)) % 50


def expected_tokens(submit, choice):
    fingerprint, tokens = fingerprints(submit.prompt, submit.caller.cache_scope)[-1], []
    while len(tokens) < submit.sampling.max_tokens and not (tokens and tokens[-1] in submit.sampling.stop_token_ids):
        tokens.append(next_token(fingerprint, choice))
        fingerprint = hash((fingerprint, tokens[-1]))
    return tokens


class NoisyOracle:
    """Drafts the right tokens, each with some chance."""

    def __init__(self, seed, accuracy, most=4):
        self.rng, self.accuracy, self.most = random.Random(seed), accuracy, most

    def propose(self, sequence, room, sequences):
        fingerprint, drafts = fingerprints(sequence.tokens, sequence.caller.cache_scope)[-1], []
        for _ in range(min(room, self.rng.randint(0, self.most))):
            drafts.append(next_token(fingerprint, sequence.choice) + (self.rng.random() > self.accuracy))
            fingerprint = hash((fingerprint, drafts[-1]))
        return drafts


class Memory:
    short_beyond = fails_beyond = math.inf

    def __init__(self):
        self.blocks = []

    def grow(self, blocks, insist):
        size = len(self.blocks) + blocks
        if size > self.fails_beyond or (size > self.short_beyond and not insist):
            return False
        self.blocks += [[None] * BLOCK_TOKENS for _ in range(blocks)]
        return True


class Simulation:
    prompt_allowance = most_tokens = None

    def __init__(self, kinds, blocks=None, slab_blocks=3, max_sequences=8, max_tokens=512, context=160, drafter=None):
        self.context, self.limits = context, (max_sequences, max_tokens)
        self.layout = lay_out(kinds, context, max_tokens)
        self.memory = Memory()
        self.pool = BlockPool(blocks, slab_blocks, self.memory)
        self.scheduler = Scheduler(PagedCache(self.layout, self.pool), max_sequences, max_tokens, drafter)
        self.requests, self.tokens, self.cached_tokens = {}, {}, {}
        self.finished, self.aborted, self.failures = set(), set(), []

    @classmethod
    def at_random(cls, rng):
        kinds = [AttentionKind(64), AttentionKind(32, 40), AttentionKind(64, 7), RollingKind(64, 2, 4)]
        kinds += [CompressedKind(128, 4), CompressedKind(640, 48), RecurrentKind(5000, 4), RecurrentKind(1024, 6)]
        kinds = rng.choices(kinds, k=rng.choice([1, 2, 4]))
        drafter = rng.choice([None, NoisyOracle(rng.random(), 0.7)])
        context, max_tokens = rng.choice([32, 70, 160]), rng.choice([3, 17, 64, 512])
        least = lay_out(kinds, context, max_tokens).peak_blocks(context)
        blocks = rng.choice([None, least, least + 1, 2 * least, 5 * least])
        simulation = cls(kinds, blocks, rng.randint(1, 5), rng.choice([1, 3, 8]), max_tokens, context, drafter)
        simulation.prompt_allowance = rng.choice([None, 8])
        if blocks is None:
            simulation.memory.short_beyond = rng.choice([0, least, math.inf])
        return simulation

    def submit(self, submit):
        self.requests[submit.request] = submit
        self.tokens |= {(submit.request, choice): [] for choice in range(submit.sampling.n)}
        self.scheduler.submit(submit)

    def abort(self, request, choice):
        self.aborted |= {key for key in self.tokens if key[0] == request and choice in (None, key[1])}
        self.scheduler.abort(request, choice)
        self.check_blocks()

    def drain(self):
        for _ in range(20000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.step()
        raise AssertionError("the requests never end")

    def step(self):
        live = [*self.scheduler.running, *self.scheduler.waiting]
        schedule = self.scheduler.schedule(self.prompt_allowance, most_tokens=self.most_tokens)
        self.check_progress(schedule, live)
        self.take(*self.scheduler.commit(schedule, self.compute(schedule, schedule.to_step().works)))
        return schedule

    def compute(self, schedule, works):
        assert len(schedule.chunks) <= self.limits[0]
        assert sum(len(work.tokens + work.drafts) for work in works) <= self.limits[1]
        self.check_blocks()
        for source, target in schedule.copies:
            self.memory.blocks[target] = self.memory.blocks[source].copy()
        prints = [
            fingerprints(w.sequence.tokens[: w.start] + work.tokens + work.drafts, w.sequence.caller.cache_scope)
            for w, work in zip(schedule.chunks, works, strict=True)
        ]
        writes = {AttentionKind: self.write, RollingKind: self.roll, CompressedKind: self.compress}
        writes |= {RecurrentKind: self.recur}
        reads = {AttentionKind: self.read, CompressedKind: self.read_compressed, RecurrentKind: self.read_state}
        for acts in (writes, reads):  # writes first, so that a wrongly shared block shows
            for chunk, own in zip(schedule.chunks, prints, strict=True):
                for group, table in enumerate(chunk.sequence.tables.groups):
                    if act := acts.get(type(self.layout.groups[group].kind)):
                        act(chunk, own, group, table)
        return [self.result(work, own) for work, own in zip(works, prints, strict=True)]

    def take(self, outputs, failures):
        self.failures += failures
        for output in outputs:
            self.record(output)
        self.check_blocks()

    def check_progress(self, schedule, live):
        assert schedule.failures or schedule.chunks or not live
        if live and len({submit.caller for submit in self.requests.values()}) == 1:
            oldest = min(live, key=lambda sequence: (sequence.arrival, sequence.request, sequence.choice))
            assert schedule.failures or schedule.chunks[0].sequence is oldest

    def slots(self, table, position):
        assert position // BLOCK_TOKENS >= table.first
        return self.memory.blocks[table.blocks[position // BLOCK_TOKENS - table.first]]

    def write(self, chunk, own, group, table):
        for position in range(chunk.start, len(own)):
            self.slots(table, position)[position % BLOCK_TOKENS] = (group, own[position])

    def read(self, chunk, own, group, table):
        reach = self.layout.groups[group].kind.window or len(own)
        for position in range(max(0, chunk.start - reach + 1), len(own)):
            assert self.slots(table, position)[position % BLOCK_TOKENS] == (group, own[position])

    def compressed_rows(self, own, group, table, since):
        """The slots, the slot and the right content of each row that is finished after position `since`."""
        kind = self.layout.groups[group].kind
        for row in range(since // kind.rate, len(own) // kind.rate):
            slots = self.memory.blocks[table.blocks[row // kind.block_rows]]
            slots += [None] * (kind.block_rows - len(slots))
            yield slots, row % kind.block_rows, (group, own[(row + 1) * kind.rate - 1])

    def compress(self, chunk, own, group, table):
        for slots, slot, content in self.compressed_rows(own, group, table, chunk.start):
            slots[slot] = content

    def read_compressed(self, chunk, own, group, table):
        assert all(slots[slot] == content for slots, slot, content in self.compressed_rows(own, group, table, 0))

    def roll(self, chunk, own, group, table):
        """Checks the whole promise and the history, then writes the window and any snapshot, amid padding."""
        kind, (tokens, base) = self.layout.groups[group].kind, table.promise
        run = [(group, fingerprint) for fingerprint in own]
        assert tokens - kind.width <= base <= max(0, chunk.start - kind.history)
        for position in range(base, chunk.start):
            assert self.memory.blocks[table.block][position - tokens] == run[position]
        self.memory.blocks[table.block] = [None] * BLOCK_TOKENS + run[max(base, len(run) - kind.width) :]
        if table.snapshot:
            block, position = table.snapshot
            self.memory.blocks[block] = [None] * BLOCK_TOKENS + run[position - kind.history : position]

    def recur(self, chunk, own, group, table):
        """Each piece of a state holds the fingerprint at its base, and those of the inputs since then."""
        state, rollback = table.view(), self.layout.groups[group].kind.rollback
        (certain, blocks), *snapshots = state.kept
        assert state.base <= state.start == chunk.start < certain <= chunk.known_end
        assert len(own) - certain <= rollback and len(snapshots) <= 3
        for piece, block in enumerate(blocks if chunk.start else ()):
            promised = [(group, piece), *own[state.base - 1 : chunk.start]]
            assert self.memory.blocks[block][: len(promised)] == promised
        for position, kept in state.kept:
            assert chunk.start < position <= len(own) and len(kept) == self.layout.groups[group].kind.blocks
            for piece, block in enumerate(kept):
                run = own[position - 1 : None if kept is blocks else position]
                self.memory.blocks[block] = [(group, piece), *run] + [None] * BLOCK_TOKENS

    def read_state(self, chunk, own, group, table):
        for position, blocks in table.view().kept:
            for piece, block in enumerate(blocks):
                assert self.memory.blocks[block][:2] == [(group, piece), own[position - 1]]

    def evict(self, rng):
        """Any cached block may be the next to go, which leaves a part of a snapshot."""
        if idle := list(self.pool.index.idle):
            self.pool.index.idle.move_to_end(rng.choice(idle), last=False)
            self.pool._free.append(self.pool.index.evict())

    def result(self, work, own):
        result = WorkResult(prompt_logprobs=[Logprob(work.scored_from + place) for place in range(len(work.scored))])
        for choice in work.choices:
            tokens = []
            for fingerprint, draft in zip(own[work.start + len(work.tokens) - 1 :], [*work.drafts, None], strict=True):
                tokens.append(next_token(fingerprint, choice))
                if tokens[-1] != draft or tokens[-1] in work.sampling.stop_token_ids:
                    break
            result.drawn[choice] = Drawn(tokens)
        return result

    def record(self, output):
        key, submit = (output.request, output.choice), self.requests[output.request]
        assert key not in self.finished | self.aborted
        if output.request not in self.cached_tokens:
            assert output.cached_tokens is not None
            self.cached_tokens[output.request] = output.cached_tokens
            if submit.sampling.prompt_logprobs is not None:
                assert [logprob.value for logprob in output.prompt_logprobs] == list(range(len(submit.prompt) - 1))
        self.tokens[key] += output.tokens
        if output.finish:
            self.finished.add(key)

    def held_blocks(self):
        return [block for sequence in self.scheduler.running for block in sequence.tables.blocks()]

    def check_blocks(self):
        held = Counter(self.held_blocks())
        assert not any(sequence.tables.groups for sequence in self.scheduler.waiting)
        assert {b: n for b in range(len(self.memory.blocks)) if (n := self.pool.holders(b))} == held
        assert self.pool.used == len(held)
        assert all(block in self.pool.index for block in self.pool.index.passing)
        assert len(self.memory.blocks) <= (self.pool.capacity or math.inf)


class WithDisk(Simulation):
    def attach(self, folder, blocks):
        files = BlockFiles(folder, b"", PAYLOAD)
        self.scheduler.cache = TieredCache(self.layout, self.pool, self, files, blocks * files.file_bytes, lambda: None)
        return self.scheduler.cache

    def wait_for_steps(self):
        pass

    def copy_out(self, block, payload):
        payload[:] = pickle.dumps(self.memory.blocks[block].copy()).ljust(PAYLOAD)
        assert len(payload) == PAYLOAD

    def copy_in(self, block, payload):
        self.memory.blocks[block] = pickle.loads(payload)

    def held_blocks(self):
        return [*super().held_blocks(), *(b for each in self.scheduler.cache._waiting.values() for b in each.held)]

    def check_progress(self, schedule, live):
        if not schedule.chunks and live:
            assert any(sequence.tables.fetching for sequence in self.scheduler.running) or self.scheduler.preemptions
            time.sleep(0.0002)


class Fixed:
    """A drafter that always proposes the same tokens."""

    def __init__(self, drafts):
        self.drafts = drafts

    def propose(self, sequence, room, sequences):
        return self.drafts[:room]


def submit(simulation, request, prompt, tenant="", priority=0, **sampling):
    caller = Caller(tenant, priority, tenant.encode())
    simulation.submit(Submit(request, list(prompt), make_sampling(**sampling), caller))


def random_submit(rng, simulation, stems, request, background=False):
    length = rng.randint(1, simulation.context - 1)
    prompt = rng.choice(stems)[: rng.choice([length, length, length // 2])]
    prompt += [rng.randrange(50) for _ in range(length - len(prompt))]
    sampling = make_sampling(max_tokens=rng.randint(0, min(40, simulation.context - length)), n=rng.choice([1, 1, 3]))
    return Submit(request, prompt, sampling, Caller(rng.choice("aab"), background=background))


def check_answers(simulation):
    for (request, choice), tokens in simulation.tokens.items():
        expected = expected_tokens(simulation.requests[request], choice)
        assert tokens == (expected[: len(tokens)] if (request, choice) in simulation.aborted else expected)
    assert simulation.pool.used == 0 and not simulation.failures
