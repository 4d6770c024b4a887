"""Gemma 4, which scales an image to a fixed number of patches and keeps its shape."""

from collections.abc import Iterator
from typing import Any, ClassVar

from engine.models.spec import VisionSpec
from engine.models.vision.tower import ImageLayout, Spell, Tower

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the numbers of tokens for an image that it was trained with


class Gemma4(Tower):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    processor_class = "Gemma4ImageProcessorPil"
    modules: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")

    def _configure(self, most_tokens: int) -> None:
        most = min(most_tokens, self.processor.max_soft_tokens)
        self.processor.max_soft_tokens = max((each for each in _TOKEN_BUDGETS if each <= most), default=70)
        self.processor.do_resize = True

    def describe(self) -> VisionSpec:
        vision = self.vision
        matrices = vision.hidden_size * (3 * vision.patch_size**2 + self.config.text_config.hidden_size)
        return self._described(matrices, 2 * vision.position_embedding_size * vision.hidden_size)

    def looks_both_ways(self, layer_type: str) -> bool:
        return layer_type == "sliding_attention" and self.config.text_config.use_bidirectional_attention == "vision"

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        config = self.config
        patch = self.processor.patch_size
        pooled = self.processor.pooling_kernel_size
        height, width = get_aspect_ratio_preserving_size(height, width, patch, self._patches, pooled)
        tokens = height * width // (patch * pooled) ** 2
        text = spell(config.boi_token_id) + spell(config.image_token_id) * tokens + spell(config.eoi_token_id)
        return ImageLayout(text, tokens)

    def features(self, model: Any, inputs: Any) -> Iterator[list[Any]]:
        yield [model.embed_vision(model.vision_tower(*self._unpadded(inputs)).last_hidden_state)]

    @property
    def _patches(self) -> int:
        """The most patches that an image is cut into."""
        return int(self.processor.max_soft_tokens * self.processor.pooling_kernel_size**2)

    def _unpadded(self, inputs: Any) -> tuple[Any, Any]:
        """Returns the pixels and positions of the image's own patches, without the processor's padding."""
        real = inputs["image_position_ids"][0, :, 0] >= 0
        return inputs["pixel_values"][:, real], inputs["image_position_ids"][:, real]

    def _described(self, matrices: int, others: int) -> VisionSpec:
        """Returns the spec, given the numbers of weights outside the layers."""
        return self._spec(
            matrix_weights=matrices,
            other_weights=others,
            patches=self._patches,
            pixels=self._patches * self.processor.patch_size**2,
            gated=True,
            most_tokens=self.processor.max_soft_tokens,
            together=self.looks_both_ways("sliding_attention"),
            stand_in=self.config.text_config.pad_token_id or 0,
        )


TOWER = Gemma4
