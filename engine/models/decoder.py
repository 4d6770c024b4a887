"""The tuned decoder: embeddings, each layer's mixer and MLP around one residual, and the head."""

from pathlib import Path
from typing import NamedTuple

import torch

from cache.layout import Places
from engine.kernels.batch import Batch
from engine.kernels.interface import Backend, Norm
from engine.models.checkpoints.reader import open_checkpoint
from engine.models.draft_head import TunedHead
from engine.models.layers.attention import Attention
from engine.models.layers.kind import Loaded, Rotations
from engine.models.precision import Precision
from engine.models.rope import frequencies
from engine.models.spec import ModelSpec
from engine.models.weights import Weights


class _Sublayer(NamedTuple):
    norm: Norm | None
    loaded: Loaded
    post_norm: Norm | None


class Decoder:
    def __init__(
        self, spec: ModelSpec, folder: Path, precision: Precision, context: int, places: Places, backend: Backend
    ) -> None:
        checkpoint = open_checkpoint(folder, spec)
        weights = Weights(spec, checkpoint, precision, places, backend)
        ropes = dict.fromkeys(each.rope for each in spec.attentions if isinstance(each, Attention) and each.rope)
        tables = {rope: frequencies(rope, folder, checkpoint, context) for rope in ropes}
        self._ropes = {rope: (values.to(backend.torch_device), scale) for rope, (values, scale) in tables.items()}
        self._backend = backend
        self._embeddings, self._head = weights.embeddings_and_head()
        # Rounded to the weights' dtype, as it is in transformers.
        scale = torch.tensor(spec.embedding_scale, dtype=getattr(torch, precision.dtype)).item()
        # Rather than scale every result, the residual is held divided by that scale. Its norms differ only in eps.
        self._embedding_scale = scale / spec.residual_scale

        def norm(key: str, factor: float = 1.0) -> Norm | None:
            found = weights.norm(key)
            return found and Norm(found.weight * factor, found.eps / spec.residual_scale**2)

        self._final_norm = norm("final_norm", spec.logit_scale)
        self._sublayers = []
        for index, layer in enumerate(spec.layers):
            weights.move_to(index)
            for name, kind in layer.kinds.items():
                post_norm = weights.norm(f"{name}_post_norm")
                self._sublayers.append(_Sublayer(norm(f"{name}_norm"), kind.load(weights), post_norm))
                if name == "mixer":
                    self._last_mixer = self._sublayers[-1].loaded
        self._replayed = backend.replayed(self._run_layers)
        self.draft_head: TunedHead | None = None
        if head := spec.head_in_use:
            [table] = self._ropes.values()  # no family with a head has a second
            vocabulary = self._embeddings, self._head
            self.draft_head = TunedHead(head, spec.hidden_size, weights, vocabulary, table)

    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        x = self._embeddings.embed(batch.tokens, self._embedding_scale)
        inputs = [x, *(self._backend.rotation(batch.positions, *table) for table in self._ropes.values())]
        if self.draft_head is None:
            return self._replayed(batch, inputs) if len(rows) == len(x) else self._run_layers(batch, inputs, rows)
        assert self._final_norm
        hidden = self._replayed(batch, inputs)  # the head reads every row
        self.draft_head.fill(batch, self._backend.norm(hidden, self._final_norm), inputs[1])
        return hidden if len(rows) == len(x) else hidden[rows]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden, self._final_norm)

    def _run_layers(self, batch: Batch, inputs: list[torch.Tensor], rows: list[int] | None = None) -> torch.Tensor:
        x = inputs[0]
        rotations: Rotations = dict(zip(self._ropes, inputs[1:], strict=True))
        for norm, loaded, post_norm in self._sublayers:
            inner = loaded.inner(x, norm, batch, rotations)
            if loaded is self._last_mixer and rows is not None:  # the other rows have left their mark in the cache
                x, inner = x[rows], inner[rows]
            if post_norm is None:
                loaded.output(inner, add_to=x)
            else:
                self._backend.norm(loaded.output(inner), post_norm, add_to=x)
        return x
