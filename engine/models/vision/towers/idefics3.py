"""Idefics3 and SmolVLM, which cut an image into square tiles, and add the whole as one more."""

import math
from collections.abc import Iterator
from typing import Any

from engine.models.spec import VisionSpec
from engine.models.vision.tower import ImageLayout, Spell, Tower

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"
_MOST_TILES = 6  # along a side: the vocabulary has no tokens for more


class Idefics3(Tower):
    model_types = ("idefics3", "smolvlm")
    processor_class = "Idefics3ImageProcessorPil"
    modules = ("vision_model", "connector")

    def _adjust(self, most_tokens: int) -> None:
        self._patches = (self.vision.image_size // self.vision.patch_size) ** 2
        self._tile_tokens, tile = self._patches // self.config.scale_factor**2, self.vision.image_size
        if self.processor.max_image_size["longest_edge"] != tile:
            raise ValueError("its processor's tiles are not of its tower's size")
        most = max(1, min(_MOST_TILES, math.isqrt(max(0, most_tokens // self._tile_tokens - 1))))
        self.processor.size.longest_edge = min(self.processor.size.longest_edge, most * tile)
        self.processor.do_resize = True

    def describe(self) -> VisionSpec:
        vision, edge = self.vision, self.processor.size.longest_edge
        tiles = self._layout_of(edge, edge)[0] or 1
        connector = vision.hidden_size * self.config.scale_factor**2 * self.config.text_config.hidden_size
        embeddings = vision.hidden_size * (3 * vision.patch_size**2 + self._patches)
        pixels = tiles * vision.image_size**2
        return self._spec(connector, embeddings, self._patches, pixels, most_tokens=tiles * self._tile_tokens)

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        tile, (_, rows, columns) = self.placeholder(spell) * self._tile_tokens, self._layout_of(width, height)
        lines = ["".join(f"{_BORDER}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        tiles = "\n".join([*lines, "", ""]) if lines else ""
        return ImageLayout(f"{tiles}{_BORDER}{_WHOLE}{tile}{_BORDER}", (rows * columns + 1) * self._tile_tokens)

    def features(self, model: Any, inputs: Any) -> Iterator[list[Any]]:
        for tile in inputs["pixel_values"][0]:
            yield [model.connector(model.vision_model(tile[None]).last_hidden_state)[0]]

    def _layout_of(self, width: int, height: int) -> tuple[int, int, int]:
        """Tiles in all, rows and columns. All are 0 where the whole is the only one."""
        tiles, rows, columns = self.processor.get_number_of_image_patches(height, width)
        return tiles, rows, columns


TOWER = Idefics3
