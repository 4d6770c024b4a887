"""Runs the model's own MTP head for a step's drafts.

The entries that it makes from its own rows lie within the step's window, and the model then stores the true ones there.
"""

from dataclasses import dataclass

from cache.storage import SlabStorage
from engine.execution.sampler import plan_draw
from engine.execution.step import Work
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend
from engine.models.interface import Head


@dataclass(frozen=True)
class DraftHeadRunner:
    head: Head
    backend: Backend
    storage: SlabStorage

    def fill(self, works: list[Work]) -> list[Work]:
        """Makes the drafts one by one, with the model's own random numbers."""
        works = [work._replace(drafts=work.drafts.copy()) if work.head_tokens else work for work in works]
        # The longest first, so that those that go on are always the leading rows.
        going = sorted((work for work in works if work.head_tokens and work.drafts), key=lambda w: -len(w.drafts))
        made, hidden = 0, None
        while going := [work for work in going if len(work.drafts) > made]:
            spans = [
                Span([(work.tokens + work.drafts)[made]], work.start + made, work.tables, shift=work.images.shift)
                for work in going
            ]
            batch, tokens = Batch(spans, self.storage), max(work.head_tokens for work in going)
            hidden = self.head.forward(batch, self.head.rows.before(batch) if hidden is None else hidden[: len(going)])
            draws = [plan_draw(work, work.choices[0], made, row, tokens) for row, work in enumerate(going)]
            draws = [draw._replace(logprobs=None) for draw in draws]
            answers = self.backend.draw(self.head.logits(hidden, tokens), tokens, draws)
            for work, (token, _) in zip(going, answers, strict=True):
                work.drafts[made] = max(0, token)  # the head's failure is only a wrong guess
            made += 1
        return works
