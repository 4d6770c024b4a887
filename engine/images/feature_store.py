"""Encodes the images that sequences wait for, one at a time, and keeps the latest features within a bound."""

from typing import TYPE_CHECKING

import torch

from engine.images.sliced import SlicedCall
from engine.messages import Image
from engine.models.spec import VisionSpec
from engine.models.vision.picture import as_seen, open_picture

if TYPE_CHECKING:
    from engine.models.vision.encoder import ImageEncoder


class FeatureStore:
    def __init__(self, encoder: "ImageEncoder", spec: VisionSpec, hidden: int) -> None:
        self.features: dict[bytes, torch.Tensor] = {}  # the least recently wanted first
        self.encoding: bytes | None = None  # the key of the image in the tower, or of the last that failed there
        self._encoder, self._most_tokens = encoder, spec.feature_bytes(hidden) // (4 * spec.layers * hidden)
        self._call: SlicedCall[torch.Tensor] | None = None

    @property
    def progress(self) -> int:
        return self._encoder.progress

    def advance(self, wanted: dict[bytes, Image], seconds: float, contested: bool) -> None:
        """Works for about so long, and raises what the tower does. Wanted features are never dropped."""
        for key in wanted.keys() & self.features.keys():
            self.features[key] = self.features.pop(key)
        if self._call and self.encoding not in wanted:
            self._call.abandon()
            self._call = None
        if not (call := self._call or self._start(wanted)):
            return
        assert self.encoding
        self._call = None
        if (features := call.advance(seconds, contested)) is None:
            self._call = call
            return
        if len(features) != (tokens := _tokens(wanted[self.encoding])):
            raise ValueError(f"it gave {len(features)} rows for {tokens} tokens")
        if not features.isfinite().all():
            raise ValueError("its features are not finite numbers")
        self.features[self.encoding] = features

    def forget(self, wanted: dict[bytes, Image]) -> None:
        for key in self.features.keys() - wanted.keys():
            del self.features[key]

    def _start(self, wanted: dict[bytes, Image]) -> SlicedCall[torch.Tensor] | None:
        """With no room, the wanted features will soon have been read, since their sequences can all advance."""
        if (key := next((key for key in wanted if key not in self.features), None)) is None:
            return None
        image, idle = wanted[key], [each for each in self.features if each not in wanted]
        while sum(map(len, self.features.values())) + _tokens(image) > self._most_tokens:
            if not idle:
                return None
            del self.features[idle.pop(0)]
        self.encoding, tower = key, self._encoder.tower
        return SlicedCall(lambda: tower.inputs(as_seen(open_picture(image.data))), self._encoder.encode)


def _tokens(image: Image) -> int:
    return sum(end - start for start, end in image.runs)
