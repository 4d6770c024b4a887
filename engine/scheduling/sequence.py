"""One choice of one request, and its part in a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cache.layout import BLOCK_TOKENS
from cache.paged import BlockTables
from cache.table import Marks
from engine.execution.step import ImageView, Work
from engine.execution.token_counts import TokenCounts
from engine.messages import Caller, FinishReason, Image, Submit
from engine.sampling import Logprob, Sampling
from engine.scheduling.prompt_images import PromptImages


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: int
    choice: int
    sampling: Sampling
    tokens: list[int]
    prompt_length: int
    computed: int = 0  # the leading tokens whose state is in the cache
    tables: BlockTables = field(default_factory=BlockTables)
    followers: list["Sequence"] = field(default_factory=list)  # choices that fork from this one after the prompt
    cached_tokens: int | None = None  # the prefix hit at first admission
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    caller: Caller = field(default_factory=Caller)
    arrival: int = 0
    started: float | None = None  # the time of its first admission
    counts: TokenCounts | None = None  # where it has penalties
    last_guesses: tuple[int, int] = (0, 0)  # of its latest drafts, those that were right and those that were checked
    head_tokens: int = 0  # as in `Work`
    adapter: int = -1
    images: PromptImages | None = None

    @classmethod
    def of(cls, submit: Submit, adapter_digests: Mapping[int, bytes] | None = None) -> list["Sequence"]:
        """The sequences to queue: one that the other choices follow, or each choice that is resumed."""
        prompt, outputs, scope = submit.prompt, submit.outputs, submit.caller.cache_scope
        images = PromptImages(submit.images, scope) if submit.images else None
        tables = BlockTables(scope=scope + (adapter_digests or {}).get(submit.adapter, b"adapter %d" % submit.adapter))
        if images:
            tables.contents, tables.together = images.contents, images.together
        tables.hash_upto(prompt, len(prompt))
        tables.marks = Marks(turn=max(0, len(tables.hashes) - 1) * BLOCK_TOKENS)
        shared: dict[str, Any] = {"caller": submit.caller, "counts": TokenCounts.of(prompt, submit.sampling)}
        shared |= {"adapter": submit.adapter, "images": images}
        choices = [
            cls(submit.request, choice, submit.sampling, prompt, len(prompt), arrival=submit.arrival, **shared)
            for choice in outputs
        ]
        if submit.resumed is None:
            choices[0].followers, choices = choices[1:], choices[:1]
        for sequence in choices:
            sequence.tokens, sequence.tables = prompt.copy(), replace(tables, groups=[], hashes=tables.hashes.copy())
            sequence.extend(outputs[sequence.choice])
        return choices

    def extend(self, output: list[int]) -> None:
        self.tokens += output
        self.counts = self.counts and self.counts.after(output)

    def note_hit(self) -> None:
        if self.cached_tokens is None and not self.tables.fetching:
            self.cached_tokens = self.computed

    @property
    def next_image(self) -> tuple[bytes, Image] | None:
        """The first whose features it needs, after its key. What comes from disk may hold them all."""
        return self.images.next(self.computed) if self.images and not self.tables.fetching else None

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
        return "length" if self.generated == self.sampling.max_tokens else None


@dataclass(slots=True)
class Chunk:
    """The positions from `start` to `end` that a sequence computes in one step. The last ones may be drafts."""

    sequence: Sequence
    start: int
    known_end: int
    drafts: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.known_end + len(self.drafts)

    @property
    def reaches_end(self) -> bool:
        """Whether the chunk leaves none of the sequence's tokens uncomputed."""
        return self.known_end == len(self.sequence.tokens)

    def to_work(self) -> Work:
        sequence, unscored = self.sequence, self.sequence.unscored
        scored_from, draws = max(unscored.start, self.start), self.reaches_end and sequence.sampling.max_tokens > 0
        rules = sequence.sampling.model_rules
        return Work(
            sequence.request,
            sequence.sampling,
            self.start,
            sequence.tokens[self.start : self.known_end],
            self.drafts,
            [table.view() for table in sequence.tables.groups],
            [each.choice for each in (sequence, *sequence.followers)] if draws else [],
            sequence.generated,
            sequence.counts,
            scored_from,
            sequence.tokens[scored_from + 1 : min(unscored.stop, self.end) + 1],
            sequence.head_tokens,
            sequence.adapter,
            sequence.images.view(self.start, self.end) if sequence.images else ImageView(),
            sequence.tokens.copy() if draws and rules and rules.reads_history else [],
        )

    def computes_next_block_of(self, other: Sequence) -> bool:
        """Whether this chunk completes the first block that `other` missed in the prefix cache."""
        block = other.computed // BLOCK_TOKENS
        if not self.start < (block + 1) * BLOCK_TOKENS <= min(self.known_end, other.reusable):
            return False
        return self.sequence.tables.hashes[block : block + 1] == other.tables.hashes[block : block + 1]
