"""Runs a smaller model for a step's drafts.

Its layers are further groups in the target's pool and compute the same positions, so prefix hits, forks,
preemption and rollback need nothing of their own.
"""

from dataclasses import dataclass

from cache.storage import SlabStorage
from engine.execution.sampler import plan_draw
from engine.execution.step import Work
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Backend
from engine.models.interface import Model


@dataclass(frozen=True)
class DraftModelRunner:
    model: Model
    backend: Backend
    storage: SlabStorage
    vocabulary: int

    def fill(self, works: list[Work]) -> list[Work]:
        """Computes each work's tokens, and then its drafts one by one, with the target's own random numbers."""
        made, going = 0, [work._replace(drafts=work.drafts.copy()) for work in works]
        filled = going
        while going:
            batch = Batch([self._span(work, made) for work in going], self.storage)
            wanting = [i for i, work in enumerate(going) if len(work.drafts) > made]
            hidden = self.model.forward(batch, [batch.first_rows[i + 1] - 1 for i in wanting])
            going = [going[i] for i in wanting]
            draws = [plan_draw(work, work.choices[0], made, row, self.vocabulary) for row, work in enumerate(going)]
            draws = [draw._replace(logprobs=None) for draw in draws]
            answers = self.backend.draw(self.model.logits(hidden), self.vocabulary, draws) if draws else []
            for work, (token, _) in zip(going, answers, strict=True):
                work.drafts[made] = max(0, token)  # a draft model's failure is only a wrong guess
            made += 1
        return filled

    def _span(self, work: Work, made: int) -> Span:
        if made:
            return Span([work.drafts[made - 1]], work.start + len(work.tokens) + made - 1, work.tables)
        # A prompt may hold ids from the padding of the target's wider head.
        return Span([min(token, self.vocabulary - 1) for token in work.tokens], work.start, work.tables)
