"""A tuned model's MTP head: one more block, which reads a token and the model's hidden row before it."""

from functools import cache

import torch

from engine.kernels.batch import Batch
from engine.kernels.interface import Linear, Norm
from engine.models.draft_head_rows import HiddenRows
from engine.models.layers.attention import Attention
from engine.models.layers.latent_attention import LatentAttention
from engine.models.spec import DraftHead
from engine.models.weights import Weights


class TunedHead:
    def __init__(
        self,
        head: DraftHead,
        hidden: int,
        weights: Weights,
        vocabulary: tuple[Linear, Linear],
        rope: tuple[torch.Tensor, float],
    ) -> None:
        """`vocabulary` is the model's embeddings and its output matrix, and `rope` its frequencies and scale."""
        assert isinstance(head.mixer, Attention | LatentAttention) and head.mlp
        self._backend, self._rope, self._frequencies = weights.backend, head.mixer.rope, rope
        self._embeddings, self._leading = vocabulary[0], cache(vocabulary[1].leading)
        own, block = head.modules(hidden)
        weights.move_to_draft_head(*own)
        self._input = weights.matrix("head_input")
        self._embedding_norm, self._hidden_norm, self._norm = (
            _norm(weights, f"head_{name}") for name in ("embedding_norm", "hidden_norm", "norm")
        )
        weights.move_to_draft_head(*block)
        self._sublayers = [(_norm(weights, f"{name}_norm"), kind.load(weights)) for name, kind in head.kinds.items()]
        self.rows = HiddenRows(*next(weights.places), hidden)
        self._replayed = self._backend.replayed(self._run_block)

    def fill(self, batch: Batch, hidden: torch.Tensor, rotation: torch.Tensor) -> None:
        """Stores the keys and values of a batch, of which the model's last hidden rows are given, after their norm."""
        norm, attention = self._sublayers[0]
        assert attention.store
        attention.store(self._join(batch, self.rows.advance(batch, hidden)), norm, batch, {self._rope: rotation})

    def forward(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        inputs = [self._join(batch, before), self._backend.rotation(batch.positions, *self._frequencies)]
        return self._backend.norm(self._replayed(batch, inputs), self._norm)

    def logits(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        return self._leading(tokens)(hidden)

    def _join(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        embedded = self._backend.norm(self._embeddings.embed(batch.tokens), self._embedding_norm)
        return self._input(torch.cat([embedded, self._backend.norm(before, self._hidden_norm)], dim=1))

    def _run_block(self, batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        x, rotation = inputs
        for norm, loaded in self._sublayers:
            loaded.output(loaded.inner(x, norm, batch, {self._rope: rotation}), add_to=x)
        return x


def _norm(weights: Weights, key: str) -> Norm:
    norm = weights.norm(key)
    assert norm is not None
    return norm
