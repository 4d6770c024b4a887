"""Decides how each token is drawn, by its request's own rules and random numbers. A back end does the arithmetic."""

import numpy as np

from engine.execution.model_rules import RulesAtDraw
from engine.execution.step import Work
from engine.kernels.interface import Adjustment, CutoffChain, Draw, Scaling
from engine.token_lists import Mask

_MASK = 2**64 - 1
_COLDEST, _HOTTEST = 1e-6, 1e6  # beyond these, a temperature overflows float32 and changes nothing


def random_key(seed: int, choice: int, position: int) -> int:
    """Counter-based, so a draw does not depend on what else was drawn, or on how often it is repeated."""
    key = 0
    for word in (seed, choice, position):
        key = ((key ^ word) + 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key


def plan_draw(work: Work, choice: int, depth: int, row: int, vocabulary: int, mask: Mask | None = None) -> Draw:
    """The draw that follows the work's first `depth` drafts, from this row of logits. `mask` is a constraint's."""
    sampling, adjustment = work.sampling, _adjustment(work, depth, vocabulary, mask)
    if sampling.temperature < _COLDEST or sampling.top_k == 1:
        return Draw(row, 0.0, 0, 1.0, 0.0, 0, adjustment, sampling.logprobs)
    key = random_key(sampling.seed, choice, work.start + len(work.tokens) + depth)
    temperature, top_k = min(sampling.temperature, _HOTTEST), sampling.top_k if sampling.top_k < vocabulary else 0
    if sampling.model_rules and (cutoffs := sampling.model_rules.cutoffs):
        chain = CutoffChain(cutoffs, temperature, max(top_k, 0), sampling.top_p, sampling.min_p)
        adjustment = (adjustment or Adjustment(None, sampling.logit_bias))._replace(chain=chain)
        return Draw(row, temperature, 0, 1.0, 0.0, key, adjustment, sampling.logprobs)
    return Draw(row, temperature, top_k, sampling.top_p, sampling.min_p, key, adjustment, sampling.logprobs)


def _adjustment(work: Work, depth: int, vocabulary: int, mask: Mask | None) -> Adjustment | None:
    sampling = work.sampling
    if mask is None and work.generated + depth < sampling.min_tokens:  # a constraint's mask has seen to that already
        mask = ~sampling.stop_token_ids.mask(vocabulary, -(-vocabulary // 8))
    bias, seen = sampling.logit_bias, work.counts and work.counts.after(work.drafts[:depth])
    scalings: tuple[Scaling, ...] = ()
    if rules := sampling.model_rules:
        here = RulesAtDraw(rules, work, depth, vocabulary)
        mask, bias, scalings = here.mask(mask), here.bias(), here.scalings()
        if seen and rules.penalty_window is not None:
            seen = here.counts_in_window(rules.penalty_window)
    if seen is None:
        return Adjustment(mask, bias, scalings=scalings) if mask is not None or bias or scalings else None
    counts = seen.counts[: seen.tokens.searchsorted(vocabulary)]
    less = np.where(counts, counts * sampling.frequency_penalty + sampling.presence_penalty, 0.0)
    return Adjustment(mask, bias, seen.tokens[: len(counts)], sampling.repetition_penalty, less, scalings)
