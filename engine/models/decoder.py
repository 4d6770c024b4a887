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
from engine.models.layers.kind import Loaded, Rope, SideInputs
from engine.models.layers.latent_attention import LatentAttention
from engine.models.layers.layer_inputs import LAYER_INPUTS
from engine.models.precision import Precision
from engine.models.rope import frequencies
from engine.models.spec import ModelSpec
from engine.models.weights import Weights

_DEEP_FEATURES = "deep features"  # their key among a step's `SideInputs`


class _Sublayer(NamedTuple):
    norm: Norm | None
    loaded: Loaded
    post_norm: Norm | None
    scale: float = 1.0  # of the whole residual after it
    ends: int | None = None  # the layer whose last it is


class Decoder:
    def __init__(
        self, spec: ModelSpec, folder: Path, precision: Precision, context: int, places: Places, backend: Backend
    ) -> None:
        checkpoint = open_checkpoint(folder, spec)
        weights = Weights(spec, checkpoint, precision, places, backend)
        ropes = dict.fromkeys(
            each.rope for each in spec.attentions if isinstance(each, Attention | LatentAttention) and each.rope
        )
        tables = {rope: frequencies(rope, folder, checkpoint, context) for rope in ropes}
        self._ropes = {rope: (values.to(backend.torch_device), scale) for rope, (values, scale) in tables.items()}
        self._backend, self._adapted, self._vision = backend, bool(spec.adapters), spec.vision
        self._embeddings, self._head = weights.embeddings_and_head()
        # Rounded to the weights' dtype, as it is in transformers.
        scale = torch.tensor(spec.embedding_scale, dtype=getattr(torch, precision.dtype)).item()
        # Rather than scale every result, the residual is held divided by that scale. Its norms differ only in eps.
        self._embedding_scale = scale / spec.residual_scale

        def norm(key: str, factor: float = 1.0) -> Norm | None:
            found = weights.norm(key)
            return found and Norm(found.weight * factor, found.eps / spec.residual_scale**2)

        self._final_norm = norm("final_norm", spec.logit_scale)
        self._logit_cap, inputs = spec.logit_cap, spec.layers[0].input
        self._layer_inputs = inputs.load_for_model(weights, spec.hidden_size) if inputs else None
        self._side_keys: list[Rope | str] = [*self._ropes, *[LAYER_INPUTS] * bool(inputs), _DEEP_FEATURES]
        self._sublayers: list[_Sublayer] = []
        for index, layer in enumerate(spec.layers):
            weights.move_to(index)
            for name, kind in layer.kinds.items():
                post_norm = weights.norm(f"{name}_post_norm")
                self._sublayers.append(_Sublayer(norm(f"{name}_norm"), kind.load(weights), post_norm))
                if name == "mixer":
                    self._last_mixer = self._sublayers[-1].loaded
                if kind.cache(spec.hidden_size, precision, 0):
                    self._last_writer = self._sublayers[-1].loaded
            stored = weights.floats("layer_scale")
            self._sublayers[-1] = self._sublayers[-1]._replace(
                scale=1.0 if stored is None else stored.item(), ends=index
            )
        self._replayed = backend.replayed(self._run_layers)
        self.draft_head: TunedHead | None = None
        if head := spec.head_in_use:
            [table] = self._ropes.values()  # no family with a head has a second
            vocabulary = self._embeddings, self._head
            self.draft_head = TunedHead(head, spec.hidden_size, weights, vocabulary, table)

    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        if self._adapted:
            self._backend.choose_adapters(batch.adapters)
        x = self._embeddings.embed(batch.tokens, self._embedding_scale)
        tokens, deep = self._place_images(batch, x)
        inputs = [x, *(self._rotation(batch, *table) for table in self._ropes.values())]
        if self._layer_inputs:
            inputs.append(self._layer_inputs(tokens, x))
        every_row = self._run_layers if deep else self._replayed
        inputs += deep
        if self.draft_head is None:
            return every_row(batch, inputs) if len(rows) == len(x) else self._run_layers(batch, inputs, rows)
        hidden = every_row(batch, inputs)  # the head reads them all
        self.draft_head.fill(batch, self.normed(hidden), inputs[1])
        return hidden if len(rows) == len(x) else hidden[rows]

    def normed(self, hidden: torch.Tensor) -> torch.Tensor:
        assert self._final_norm
        return self._backend.norm(hidden, self._final_norm)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._head(hidden, self._final_norm)
        if self._logit_cap:
            self._backend.scale(logits, self._logit_cap, capped=True)
        return logits

    def _place_images(self, batch: Batch, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Puts their embeddings into `x`. Returns the tokens with stand-ins, and any [rows, layers, hidden] to add."""
        if not (self._vision and (images := batch.images)):
            return batch.tokens, []
        tokens, deep = batch.tokens.clone(), x.new_zeros(len(x), self._vision.layers - 1, x.shape[1])
        for rows, features in images:
            tokens[rows], x[rows], deep[rows] = self._vision.stand_in, features[:, 0], features[:, 1:]
        return tokens, [deep] * (self._vision.layers > 1)

    def _rotation(self, batch: Batch, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
        if not self._vision or (axes := batch.axes) is None:
            return self._backend.rotation(batch.positions, frequencies, scale)
        tables = torch.stack([self._backend.rotation(positions, frequencies, scale) for positions in axes])
        return tables.gather(0, torch.tensor(self._vision.axes * 2, device=tables.device).expand(1, *tables.shape[1:]))[
            0
        ]

    def _run_layers(self, batch: Batch, inputs: list[torch.Tensor], rows: list[int] | None = None) -> torch.Tensor:
        x = inputs[0]
        side: SideInputs = dict(zip(self._side_keys, inputs[1:], strict=False))
        for norm, loaded, post_norm, scale, ends in self._sublayers:
            inner = loaded.inner(x, norm, batch, side)
            # The other rows have left their mark in the cache. Later mixers only read it, and take whole spans.
            if rows is not None and (loaded is self._last_mixer or loaded is self._last_writer):
                if not rows:
                    return x[:0]
                adapters = batch.adapters if self._adapted else []
                batch, kept = (batch, rows) if loaded is self._last_mixer else batch.tails(rows)
                if self._adapted:
                    self._backend.choose_adapters([adapters[row] for row in kept])
                x, inner, side = x[kept], inner[kept], {key: value[kept] for key, value in side.items()}
                rows = list(map({row: index for index, row in enumerate(kept)}.__getitem__, rows))
            if post_norm is None:
                loaded.output(inner, add_to=x)
            else:
                self._backend.norm(loaded.output(inner), post_norm, add_to=x)
            if scale != 1:
                self._backend.scale(x, scale)
            if ends is not None and _DEEP_FEATURES in side and ends < side[_DEEP_FEATURES].shape[1]:
                x += side[_DEEP_FEATURES][:, ends]
        return x
