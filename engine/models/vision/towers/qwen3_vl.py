"""Qwen3-VL and Qwen3.5, which read an image at its own size and give its tokens positions on three axes."""

from collections.abc import Iterator
from typing import Any

from engine.models.rope_spec import rope_parameters
from engine.models.spec import VisionSpec
from engine.models.vision.tower import ImageLayout, Spell, Tower


class Qwen3Vl(Tower):
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    processor_class = "Qwen2VLImageProcessorPil"
    modules = ("visual",)

    def _configure(self, most_tokens: int) -> None:
        self._side = self.processor.patch_size * self.processor.merge_size  # of one token's square, in pixels
        size = self.processor.size  # whose edges are areas, in pixels
        size.longest_edge = min(size.longest_edge, most_tokens * self._side**2)
        size.shortest_edge = min(size.shortest_edge, size.longest_edge // 2)  # scaling up rounds both sides up
        self.processor.do_resize = True

    def describe(self) -> VisionSpec:
        vision = self.vision
        pixels = self.processor.size.longest_edge
        layers = 1
        if self.config.model_type.startswith("qwen3_vl"):  # which adds further features after its first layers
            layers += len(getattr(vision, "deepstack_visual_indexes", ()))
        merged = vision.hidden_size * vision.spatial_merge_size**2
        mergers = layers * merged * (merged + vision.out_hidden_size)
        patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        embeddings = vision.hidden_size * (patch + vision.num_position_embeddings)
        return self._spec(
            matrix_weights=mergers,
            other_weights=embeddings,
            patches=pixels // vision.patch_size**2,
            pixels=pixels,
            most_tokens=pixels // self._side**2,
            layers=layers,
            axes=self._axes(),
        )

    def placeholder(self, spell: Spell) -> str:
        return self._text(1, spell)

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size = self.processor.size
        resized = smart_resize(height, width, self._side, size.shortest_edge, size.longest_edge)
        rows, columns = (pixels // self._side for pixels in resized)
        if rows * columns * self._side**2 > size.longest_edge:
            raise ValueError("its short side cannot be scaled below one token")
        return ImageLayout(self._text(rows * columns, spell), rows * columns, (rows, columns))

    def features(self, model: Any, inputs: Any) -> Iterator[list[Any]]:
        output = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        yield [output.pooler_output, *output.get("deepstack_features", ())]

    def _text(self, tokens: int, spell: Spell) -> str:
        config = self.config
        return (
            spell(config.vision_start_token_id)
            + spell(config.image_token_id) * tokens
            + spell(config.vision_end_token_id)
        )

    def _axes(self) -> tuple[int, ...]:
        """Returns the axis that turns each pair of RoPE's dimensions: 0 is time, 1 height and 2 width.

        They take turns, the last two until their sections are used up.
        """
        text = self.config.text_config
        [rope] = rope_parameters(text).values()
        sections = rope.get("mrope_section") or ([24, 20, 20] if "_vl" in text.model_type else [11, 11, 10])
        pairs = int(text.head_dim * rope.get("partial_rotary_factor", 1.0)) // 2
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


TOWER = Qwen3Vl
