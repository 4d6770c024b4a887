"""A tuned decoder as an encoder. It reads each input whole, so all its layers can share one layer's blocks."""

from pathlib import Path

import torch

from cache.layout import AttentionKind
from engine.embedding.body import Input
from engine.kernels.interface import Backend
from engine.kernels.scratch_cache import PLACE, ScratchCache
from engine.models.decoder import Decoder
from engine.models.encoder_spec import EncoderSpec
from engine.models.precision import Precision
from engine.models.spec import ModelSpec


class CausalBody:
    def __init__(self, spec: EncoderSpec, decoder: ModelSpec, backend: Backend) -> None:
        precision, self._backend = Precision(decoder.dtype), backend
        kinds = [kind for kind in decoder.layer_kinds(precision) if isinstance(kind, AttentionKind)]
        places = [(kind, PLACE) for kind in decoder.layer_kinds(precision)]
        self._decoder = Decoder(decoder, Path(spec.folder), precision, spec.max_tokens, places, backend)
        self._cache = ScratchCache(max(kind.token_bytes for kind in kinds))

    @property
    def progress(self) -> int:
        return sum(list(self._backend.launches.values()))

    def hidden(self, inputs: list[Input], only: int | None) -> list[torch.Tensor]:
        batch, lengths = (
            self._cache.batch([each.tokens for each in inputs], False),
            [len(each.tokens) for each in inputs],
        )
        rows = list(range(sum(lengths)))
        if only is not None:
            rows, lengths = (
                [first + only % n for first, n in zip(batch.first_rows, lengths, strict=False)],
                [1] * len(inputs),
            )
        return list(torch.split(self._decoder.normed(self._decoder.forward(batch, rows)), lengths))
