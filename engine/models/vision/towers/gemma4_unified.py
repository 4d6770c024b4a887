"""Gemma 4's unified models, which have no layers for images, and only project each token's pixels."""

from collections.abc import Iterator
from typing import Any, ClassVar

from engine.models.spec import VisionSpec
from engine.models.vision.towers.gemma4 import Gemma4


class Gemma4Unified(Gemma4):
    model_types = ("gemma4_unified",)
    modules = ("embed_vision",)
    renames: ClassVar[dict[str, str]] = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
    }

    def _configure(self, most_tokens: int) -> None:
        """Has Gemma 4's processor stand in for this family's, which needs torchvision.

        That one joins patches into larger ones, which Gemma 4's can cut at once.
        """
        super()._configure(most_tokens)
        self.processor.patch_size = self.vision.model_patch_size
        self.processor.pooling_kernel_size = 1

    def describe(self) -> VisionSpec:
        vision = self.vision
        hidden = self.config.text_config.hidden_size
        matrices = vision.mm_embed_dim * (3 * vision.model_patch_size**2 + hidden)
        return self._described(matrices, 2 * vision.mm_posemb_size * vision.mm_embed_dim)

    def features(self, model: Any, inputs: Any) -> Iterator[list[Any]]:
        yield [model.embed_vision(*self._unpadded(inputs)).pooler_output[0]]


TOWER = Gemma4Unified
