"""What users ask of a model, put to a real engine through its messages and timed by the host's clock."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from benchmarks.gpu.cases import Figures
from benchmarks.gpu.costs import decode_bytes, prompt_operations
from benchmarks.gpu.timing import Meter
from benchmarks.random_checkpoint import StoredFormats
from engine.core import Engine
from engine.messages import Abort, Submit
from engine.models.layers.experts import Experts
from engine.models.spec import ModelSpec
from engine.sampling import Sampling

DENSE_GOAL = 0.75  # of the bandwidth, for one user
EXPERTS_GOAL = 0.5
PROMPT_GOAL = 0.5  # of the peak


class Lengths(NamedTuple):
    """How many users and tokens the loads have."""

    users: int
    question: int  # the tokens before a reply
    reply: int  # that are timed
    prompt: int
    rounds: int


FULL = Lengths(users=32, question=256, reply=48, prompt=8000, rounds=3)
TINY = Lengths(users=2, question=2, reply=3, prompt=6, rounds=1)


def against_goal(share: object, goal: float) -> Figures:
    assert isinstance(share, float)
    return {"goal": f"{goal:.0%} {'met' if share >= goal else 'MISSED'}"}


class Loads:
    """Puts loads to an engine, one at a time. Each returns its figures, and leaves the engine idle."""

    def __init__(self, engine: Engine, spec: ModelSpec, formats: StoredFormats, meter: Meter, lengths: Lengths) -> None:
        self.engine = engine
        self._spec = spec
        self._formats = formats
        self._meter = meter
        self._lengths = lengths
        self._random = random.Random(0)
        self._requests = count()
        self._replies: defaultdict[int, list[int]] = defaultdict(list)

    def one_user(self) -> Figures:
        figures = self._decodes(users=1, history=self._lengths.question)
        has_experts = any(isinstance(kind, Experts) for kind in self._spec.kinds)
        return figures | against_goal(figures["bandwidth_share"], EXPERTS_GOAL if has_experts else DENSE_GOAL)

    def one_user_after_a_prompt(self) -> Figures:
        return self._decodes(users=1, history=self._lengths.prompt)

    def many_users(self) -> Figures:
        """They sample, as a server's users mostly do."""
        return self._decodes(self._lengths.users, history=self._lengths.question, temperature=0.8)

    def prompt(self) -> Figures:
        tokens = self._lengths.prompt
        seconds = min(self._read_prompt() for _ in range(self._lengths.rounds))
        share = prompt_operations(self._spec, tokens) / seconds / self._meter.peak
        figures: Figures = {"tokens": tokens, "seconds": seconds, "tokens_s": tokens / seconds, "peak_share": share}
        return figures | against_goal(share, PROMPT_GOAL)

    def prompt_rate(self) -> Figures:
        """A prompt's speed, where no one card's peak bounds it."""
        seconds = min(self._read_prompt() for _ in range(self._lengths.rounds))
        return {"tokens": self._lengths.prompt, "seconds": seconds, "tokens_s": self._lengths.prompt / seconds}

    def throughput(self, users: int | None = None) -> Figures:
        """All users' tokens in a second of the best round, also where each step has only some of the users."""
        lengths = self._lengths
        rates = []
        with self._streams([self._tokens(lengths.question) for _ in range(users or lengths.users)]) as requests:
            for _ in range(lengths.rounds):
                before = [len(self._replies[each]) for each in requests]
                started = time.perf_counter()
                self._step_until_each_has(requests, min(before) + lengths.reply)
                seconds = time.perf_counter() - started
                rates.append((sum(len(self._replies[each]) for each in requests) - sum(before)) / seconds)
        return {"tokens_s": max(rates)}

    def prompt_beside_a_stream(self) -> Figures:
        """The prompt's time, and the pauses between the stream's tokens meanwhile."""
        with self._streams([self._tokens(self._lengths.question)]) as [stream]:
            self._step_until_each_has([stream], self._lengths.reply)  # so that the pacer knows a decode's cost
            request = self._submit(self._tokens(self._lengths.prompt), max_tokens=1)
            started = last_token = time.perf_counter()
            pauses = []
            while not self._replies[request]:
                before = len(self._replies[stream])
                self._step()
                if len(self._replies[stream]) > before:
                    pauses.append(time.perf_counter() - last_token)
                    last_token += pauses[-1]
            seconds = time.perf_counter() - started
        pauses = pauses or [seconds]
        return {
            "seconds": seconds,
            "median_pause_ms": statistics.median(pauses) * 1e3,
            "longest_pause_ms": max(pauses) * 1e3,
        }

    def speculation(self) -> Figures:
        """One user asks the same again, after its first answer, so that n-grams and an MTP head both can be right."""
        seconds = 0.0
        steps = tokens = 0
        before = self.engine.stats()
        for _ in range(self._lengths.rounds):
            question = self._tokens(self._lengths.question)
            with self._streams([question]) as [first]:
                self._step_until_each_has([first], self._lengths.reply)
            with self._streams([question + self._replies[first] + question]) as [second]:
                tokens -= len(self._replies[second])
                started = time.perf_counter()
                steps += self._step_until_each_has([second], len(self._replies[second]) + self._lengths.reply)
                seconds += time.perf_counter() - started
                tokens += len(self._replies[second])
        after = self.engine.stats()
        return {
            "step_ms": seconds / steps * 1e3,
            "tokens_s": tokens / seconds,
            "tokens_in_a_step": tokens / steps,
            "drafts": after.draft_tokens - before.draft_tokens,
            "accepted": after.accepted_draft_tokens - before.accepted_draft_tokens,
        }

    def _decodes(self, users: int, history: int, temperature: float = 0.0) -> Figures:
        """Times steps in which all users decode. The fastest round counts, since the first may still allocate."""
        reply = self._lengths.reply
        rounds = []
        with self._streams([self._tokens(history) for _ in range(users)], temperature) as requests:
            for _ in range(self._lengths.rounds):
                before = sum(len(self._replies[each]) for each in requests)
                started = time.perf_counter()
                for _ in range(reply):
                    self._step()
                seconds = time.perf_counter() - started
                rounds.append((seconds, sum(len(self._replies[each]) for each in requests) - before))
        seconds, tokens = min(rounds)
        if tokens < users * reply:
            raise RuntimeError(f"{users} users got only {tokens} tokens in {reply} steps, so they did not all fit")
        moved_bytes = decode_bytes(self._spec, self._formats, users, history)
        figures: Figures = {"step_ms": seconds / reply * 1e3, "tokens_s": tokens / seconds}
        return figures | self._meter.shares(seconds / reply, moved_bytes, operations=0)

    def _read_prompt(self) -> float:
        prompt = self._tokens(self._lengths.prompt)
        started = time.perf_counter()
        self._step_until_each_has([self._submit(prompt, max_tokens=1)], 1)
        seconds = time.perf_counter() - started
        self._step_until(lambda: not self.engine.busy)
        return seconds

    @contextmanager
    def _streams(self, prompts: list[list[int]], temperature: float = 0.0) -> Iterator[list[int]]:
        """Starts a request for each prompt, and yields their ids once all are decoding. It ends them afterwards."""
        context = self.engine.plan.max_model_len
        requests = [self._submit(prompt, context - len(prompt), temperature) for prompt in prompts]
        self._step_until_each_has(requests, 1)
        yield requests
        for request in requests:
            self.engine.receive(Abort(request))
        self._step_until(lambda: not self.engine.busy)

    def _tokens(self, length: int) -> list[int]:
        return self._random.choices(range(self._spec.vocab_size), k=length)

    def _submit(self, prompt: list[int], max_tokens: int, temperature: float = 0.0) -> int:
        request = next(self._requests)
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=0.95, seed=request)
        self.engine.receive(Submit(request, prompt, sampling))
        return request

    def _step_until_each_has(self, requests: list[int], tokens: int) -> int:
        return self._step_until(lambda: all(len(self._replies[each]) >= tokens for each in requests))

    def _step_until(self, is_done: Callable[[], bool]) -> int:
        """Steps for as long as it takes, and counts the steps."""
        steps = 0
        while not is_done():
            self._step()
            steps += 1
        return steps

    def _step(self) -> None:
        if not self.engine.busy:
            raise RuntimeError("the requests ended before the measurement did")
        step = self.engine.step()
        if step.failures:
            raise RuntimeError(step.failures[0].message)
        for output in step.outputs:
            self._replies[output.request] += output.tokens
