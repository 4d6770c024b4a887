"""Gemma 3, whose SigLIP tower reads every image as one square."""

from collections.abc import Iterator
from typing import Any, ClassVar

from engine.models.spec import VisionSpec
from engine.models.vision.tower import ImageLayout, Spell, Tower


class Gemma3(Tower):
    model_types = ("gemma3",)
    processor_class = "Gemma3ImageProcessorPil"
    modules = ("vision_tower", "multi_modal_projector")
    renames: ClassVar[dict[str, str]] = {"vision_tower.vision_model.": "vision_tower."}

    def _configure(self, most_tokens: int) -> None:
        self.processor.do_pan_and_scan = False

    def describe(self) -> VisionSpec:
        vision = self.vision
        patches = (self.vision.image_size // self.vision.patch_size) ** 2
        others = vision.hidden_size * (3 * vision.patch_size**2 + patches + self.config.text_config.hidden_size)
        return self._spec(
            matrix_weights=0,
            other_weights=others,
            patches=patches,
            pixels=vision.image_size**2,
            most_tokens=self.config.mm_tokens_per_image,
            together=True,
        )

    def looks_both_ways(self, layer_type: str) -> bool:
        return True

    def placeholder(self, spell: Spell) -> str:
        return spell(self.config.boi_token_id)

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        config = self.config
        tokens = self.config.mm_tokens_per_image
        text = spell(config.boi_token_id) + spell(config.image_token_id) * tokens + spell(config.eoi_token_id)
        return ImageLayout(f"\n\n{text}\n\n", tokens)

    def features(self, model: Any, inputs: Any) -> Iterator[list[Any]]:
        yield [model.multi_modal_projector(model.vision_tower(inputs["pixel_values"]).last_hidden_state)[0]]


TOWER = Gemma3
