"""The tuned decoder."""

from pathlib import Path

import torch

from cache.layout import Places
from engine.kernels.batch import Batch
from engine.kernels.interface import Backend, ConvLayer
from engine.models.precision import Precision
from engine.models.rope import frequencies
from engine.models.spec import ModelSpec
from engine.models.weights import Weights


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        folder: Path,
        precision: Precision,
        context: int,
        places: Places,
        backend: Backend,
    ) -> None:
        weights = Weights(spec, folder, precision, backend)
        ropes = list(dict.fromkeys(layer.rope for layer in spec.layers if layer.rope))
        self._backend = backend
        tables = (frequencies(rope, folder, context) for rope in ropes)
        self._ropes = [(values.to(backend.torch_device), scale) for values, scale in tables]
        self._embeddings, self._head = weights.embeddings_and_head()
        # Rounded to the weights' dtype, as it is in transformers.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=getattr(torch, precision.dtype)).item()
        self._final_norm = weights.norm(spec.names.final_norm)
        self._blocks = [
            (weights.block(index, *places[index]), ropes.index(layer.rope) if layer.rope else 0)
            for index, layer in enumerate(spec.layers)
        ]
        self._replayed = backend.replayed(self._run_blocks)

    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        x = self._embeddings.embed(batch.tokens, self._embedding_scale)
        inputs = [x, *(self._backend.rotation(batch.positions, *rope) for rope in self._ropes)]
        return self._replayed(batch, inputs) if len(rows) == len(x) else self._run_blocks(batch, inputs, rows)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden, self._final_norm)

    def _run_blocks(self, batch: Batch, inputs: list[torch.Tensor], rows: list[int] | None = None) -> torch.Tensor:
        backend, last = self._backend, self._blocks[-1][0]
        x, *rotations = inputs
        for block, rope in self._blocks:
            mixer, projected = block.mixer, block.mixer_in(x, block.mixer_norm)
            if isinstance(mixer, ConvLayer):
                mixed = backend.short_conv(projected, mixer, batch)
            else:
                backend.rope_and_store(projected, rotations[rope], mixer, batch)
                mixed = backend.attention(projected, mixer, batch)
            if block is last and rows is not None:  # the other rows have left their mark in the cache
                x, mixed = x[rows], mixed[rows]
            if block.mixer_post_norm is None:
                block.mixer_out(mixed, add_to=x)
            else:
                backend.norm(block.mixer_out(mixed), block.mixer_post_norm, add_to=x)
            gated = block.mlp_in(x, block.mlp_norm)
            if block.mlp_post_norm is None:
                block.mlp_out(gated, add_to=x)
            else:
                backend.norm(block.mlp_out(gated), block.mlp_post_norm, add_to=x)
        return x
