"""The two schedulers on one cache: one for interactive requests, and one for batch work, which gives way to them."""

from msgspec.structs import replace

from cache.paged import PagedCache
from engine.messages import Caller, Submit
from engine.scheduling.batch_share import BatchShare, Turn
from engine.scheduling.scheduler import Drafter, Schedule, Scheduler
from engine.scheduling.sequence import Sequence

_PROMOTED_TENANT = "\0promoted"  # which no key is named
_STALLED_TURNS = 8  # of batch work, after which its first sequence is promoted
_STEPS_ALONE = 32  # in which a promoted sequence decodes with no interactive one, after which it goes back


class Lanes:
    """Says whose turn it is, and sees to it that batch work ends however often it loses its blocks.

    Interactive sequences take the blocks of batch work whenever they need them, so in a small pool it might compute the
    same tokens for ever. If its first sequence gets no further for several turns, that one is therefore promoted: it
    joins the interactive lane as a tenant of its own, and the time that it takes there comes out of the share.
    """

    def __init__(self, cache: PagedCache, max_sequences: int, max_tokens: int, drafter: Drafter | None = None) -> None:
        self.batch = Scheduler(cache, max_sequences, max_tokens, drafter)
        self.interactive = Scheduler(cache, max_sequences, max_tokens, drafter, lower=self.batch)
        self.both = self.interactive, self.batch
        self.share = BatchShare(max_tokens)
        self._first: Sequence | None = None  # of the batch lane
        self._furthest = 0  # the most tokens that it has had computed
        self._stalled_turns = 0
        self._promoted_from: Caller | None = None  # the real caller, while a sequence is promoted
        self._steps_alone = 0

    def of(self, submit: Submit) -> Scheduler:
        return self.batch if submit.caller.background else self.interactive

    def abort(self, request: int, choice: int | None = None) -> None:
        for lane in self.both:
            lane.abort(request, choice)

    def next_turn(self, embeds_interactive: bool = False, embeds_batch: bool = False) -> Turn:
        """The arguments say what kinds of embedding work there are, since those share the time too."""
        return self.share.next_turn(self.interactive.busy or embeds_interactive, self.batch.busy or embeds_batch)

    def observe(
        self, turn: Turn, schedule: Schedule, seconds: float, embedded_tokens: int = 0, embeds_batch: bool = False
    ) -> None:
        """Notes a step that has been committed, and how long all of it took."""
        if turn.most_tokens is not None:
            self.share.observe_batch(seconds, schedule.tokens + embedded_tokens)
            self._watch_first()
        elif turn.is_batch:
            return
        elif self._promoted_from:
            self._observe_promoted(self._promoted_from, schedule, seconds)
        elif self.batch.busy or embeds_batch:
            self.share.observe_interactive(seconds)

    def _watch_first(self) -> None:
        """Promotes the batch lane's first sequence if it has stalled."""
        running = self.batch.running
        first = running[0] if running else self.batch.waiting.first(running)
        if first is not self._first:
            self._first, self._furthest, self._stalled_turns = first, 0, 0
        if first is None or first.tables.fetching:
            return
        if running and first.computed > self._furthest:
            self._furthest, self._stalled_turns = first.computed, 0
            return
        self._stalled_turns += 1
        if self._stalled_turns >= _STALLED_TURNS and not self._promoted_from:
            self._promoted_from, self._steps_alone = first.caller, 0
            _move(first, self.batch, self.interactive, replace(first.caller, tenant=_PROMOTED_TENANT))

    def _observe_promoted(self, caller: Caller, schedule: Schedule, seconds: float) -> None:
        """Charges the share for a promoted sequence, and sends it back once nobody else is there."""
        lane = self.interactive
        sequences = [*lane.running, *lane.waiting]
        promoted = [each for each in sequences if each.caller.background]  # its further choices too
        if len(promoted) < len(sequences):
            self._steps_alone = 0
            tokens = sum(each.end - each.start for each in schedule.chunks if each.sequence.caller.background)
            keeps_others_out = any(each.caller.background for each in lane.running) and bool(lane.waiting)
            self.share.observe_interactive(seconds, 1.0 if keeps_others_out else tokens / max(1, schedule.tokens))
        elif any(each.decoding for each in lane.running):
            self._steps_alone += 1
        if not promoted or self._steps_alone == _STEPS_ALONE:
            self._promoted_from = None
            for sequence in promoted:
                _move(sequence, lane, self.batch, caller)


def _move(sequence: Sequence, source: Scheduler, target: Scheduler, caller: Caller) -> None:
    """Queues the sequence in another lane. What it has computed stays in the prefix cache."""
    source.remove(sequence)
    for each in (sequence, *sequence.followers):
        each.caller = caller
    target.waiting.add(sequence)
