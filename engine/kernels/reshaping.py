"""The steps of sampling that only a model's own generation settings ask for, in torch, for any device.

Each takes one row by itself, so the batch has no part in the result.
"""

import math

import torch

from engine.kernels.interface import Adjustment, CutoffChain

_TOP_H_TOKENS = 100  # the likeliest, among which top-h measures the entropy


def reshape(row: torch.Tensor, adjustment: Adjustment) -> None:
    """Applies the adjustment's scalings and its cutoffs to a row of logits, in place."""
    for scaling in adjustment.scalings:
        tokens = torch.from_numpy(scaling.tokens).to(row.device)
        values = row[tokens]
        scaled = torch.where(values > 0, values * scaling.positive, values * scaling.negative)
        row[tokens] = torch.where(values.isfinite(), scaled, values)
    if adjustment.chain and row.max().isfinite():  # any other row is for the sampler to judge
        kept = _survivors(row, adjustment.chain)
        values = row[kept]
        row.fill_(-math.inf)
        row[kept] = values


def _survivors(row: torch.Tensor, chain: CutoffChain) -> torch.Tensor:
    """Returns the tokens that pass every cut. Each cut sees the probabilities among those that are left."""
    cutoffs = chain.cutoffs
    most = min(chain.top_k or len(row), len(row))
    if cutoffs.top_h:
        most = min(_TOP_H_TOKENS, len(row))
    candidates = (row >= row.topk(most).values[-1]) if most < len(row) else row.isfinite()
    tokens = candidates.nonzero()[:, 0]
    tokens = tokens[row[tokens].argsort(descending=True, stable=True)]

    def chances() -> torch.Tensor:
        return (row[tokens].double() / chain.temperature).softmax(0)

    if cutoffs.top_h:
        entropies = torch.special.entr(chances())
        tokens = _leading(tokens, entropies.cumsum(0) <= cutoffs.top_h * entropies.sum())
        tokens = tokens[: chain.top_k or None]
    if chain.top_p < 1:
        each = chances()
        tokens = _leading(tokens, each.cumsum(0) - each < chain.top_p)
    if chain.min_p:
        each = chances()
        tokens = _leading(tokens, each >= chain.min_p * each[0])
    if cutoffs.typical_p < 1:
        each = chances()
        distances, order = (each.log() + torch.special.entr(each).sum()).abs().sort(stable=True)
        last = min(int((each[order].cumsum(0) < cutoffs.typical_p).sum()), len(order) - 1)
        tokens = tokens[order[distances <= distances[last]].sort().values]
    if cutoffs.epsilon:
        tokens = _leading(tokens, chances() >= cutoffs.epsilon)
    if cutoffs.eta:
        each = chances()
        entropy = float(torch.special.entr(each).sum())
        tokens = _leading(tokens, each >= min(cutoffs.eta, math.sqrt(cutoffs.eta) * math.exp(-entropy)))
    return tokens


def _leading(tokens: torch.Tensor, passes: torch.Tensor) -> torch.Tensor:
    """Keeps as many of the likeliest tokens as pass, and always the first."""
    return tokens[: max(1, int(passes.sum()))]
