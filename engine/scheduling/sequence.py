"""One choice of one request, and its part in a step."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cache.layout import BLOCK_TOKENS
from cache.paged import Holding
from cache.prefix import extend_hashes
from engine.execution.token_counts import TokenCounts
from engine.messages import Caller, FinishReason, Submit
from engine.sampling import Logprob, Sampling
from engine.structured.constraint import Constraint


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: int
    choice: int
    sampling: Sampling
    tokens: list[int]
    prompt_length: int
    computed: int = 0  # the leading tokens whose state is in the cache
    holding: Holding = field(default_factory=Holding)
    followers: list["Sequence"] = field(default_factory=list)  # choices that fork from this one after the prompt
    cached_tokens: int | None = None  # the prefix hit at first admission
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    constraint: Constraint | None = None
    caller: Caller = field(default_factory=Caller)
    arrival: int = 0
    started: float | None = None  # the time of its first admission
    counts: TokenCounts | None = None  # where it has penalties. The sampler brings them up to date.

    @classmethod
    def of(cls, submit: Submit, constraints: Iterable[Constraint] = ()) -> list["Sequence"]:
        """The sequences to queue. With a grammar, each choice has a constraint, in the order of `outputs`."""
        each, prompt, counts = iter(constraints), submit.prompt, TokenCounts.of(submit.prompt, submit.sampling)
        outputs, hashes = submit.outputs, list[bytes]()
        extend_hashes(hashes, prompt, len(prompt), submit.caller.cache_scope)
        leader, *others = choices = [
            cls(
                submit.request, choice, submit.sampling, prompt, len(prompt), constraint=next(each, None), counts=counts
            )
            for choice in outputs
        ]
        for sequence in choices:
            sequence.caller, sequence.arrival = submit.caller, submit.arrival
        if submit.resumed is None:  # otherwise each is like a sequence that was preempted
            leader.followers, choices = others, [leader]
        for sequence in choices:
            sequence.tokens = prompt + outputs[sequence.choice]
            sequence.holding = Holding(hashes=hashes.copy(), scope=submit.caller.cache_scope)
        return choices

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether all that it has to compute is the token that it drew last."""
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    @property
    def unscored(self) -> range:
        """The positions whose logits are still wanted for the prompt's logprobs."""
        if self.sampling.prompt_logprobs is None or self.generated:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache: it holds no logits, so never one that must yield them."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    @property
    def finish(self) -> FinishReason | None:
        if self.generated and self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        if self.constraint and self.constraint.complete:
            return "stop"
        return "length" if self.generated == self.sampling.max_tokens else None


@dataclass(slots=True)
class Window:
    """The positions from `start` to `end` that a sequence computes in one step. The last ones may be drafts."""

    sequence: Sequence
    start: int
    known_end: int
    drafts: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.known_end + len(self.drafts)

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.start : self.known_end] + self.drafts

    @property
    def reaches_end(self) -> bool:
        """Whether the window leaves none of the sequence's tokens uncomputed."""
        return self.known_end == len(self.sequence.tokens)

    @property
    def draws(self) -> bool:
        return self.reaches_end and self.sequence.sampling.max_tokens > 0

    def computes_next_block_of(self, other: Sequence) -> bool:
        """Whether this window completes the first block that `other` missed in the prefix cache."""
        block = other.computed // BLOCK_TOKENS
        if not self.start < (block + 1) * BLOCK_TOKENS <= min(self.known_end, other.reusable):
            return False
        return self.sequence.holding.hashes[block : block + 1] == other.holding.hashes[block : block + 1]


@dataclass(slots=True)
class Drawn:
    """The tokens that a step chose for one sequence: the drafts that it accepted, and one more."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(slots=True)
class Result:
    """What the model made of one window."""

    drawn: dict[Sequence, Drawn] = field(default_factory=dict)  # for the sequence and its followers
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None
    callers_fault: bool = False
    among_others: bool = False
