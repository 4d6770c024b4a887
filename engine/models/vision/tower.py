"""What each family of vision towers provides. No tower's file imports torch, since the front end reads them too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from engine.models.spec import VisionSpec

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

Spell = Callable[[int], str]  # a token's text
_PIXEL_BYTES = 60  # a processor holds several copies of a resized image in floats


class ImageLayout(NamedTuple):
    """How an image of some size appears in a prompt."""

    text: str
    tokens: int  # that get its features
    grid: tuple[int, int] | None = None  # their rows and columns, for three-axis RoPE


class Tower:
    model_types: ClassVar[tuple[str, ...]]  # of the whole model's config
    processor_class: ClassVar[str]  # in transformers, the one that needs only Pillow
    modules: ClassVar[tuple[str, ...]]  # of the whole model, those that `features` runs
    renames: ClassVar[dict[str, str]] = {}  # of the starts of names in published checkpoints, to the modules' own

    def __init__(self, config: Any, folder: Path, most_tokens: int) -> None:
        """An image is scaled down to `most_tokens`, as far as the family allows."""
        import transformers

        self.config, self.vision = config, config.vision_config
        kind = getattr(transformers, self.processor_class)
        self.processor = kind.from_dict(kind.get_image_processor_dict(folder)[0])
        self._adjust(most_tokens)

    def _adjust(self, most_tokens: int) -> None:
        """Changes the processor's options."""
        raise NotImplementedError

    def renamed(self, tensor: str) -> str:
        name = tensor.removeprefix("model.")
        return next((new + name.removeprefix(old) for old, new in self.renames.items() if name.startswith(old)), name)

    def describe(self) -> VisionSpec:
        raise NotImplementedError

    def looks_both_ways(self, layer_type: str) -> bool:
        """Whether an image's tokens see one another in this layer of the text model."""
        return False

    def placeholder(self, spell: Spell) -> str:
        """What the chat template writes for an image."""
        return spell(self.config.image_token_id)

    def layout(self, width: int, height: int, spell: Spell) -> ImageLayout:
        """Raises ValueError for a shape that the processor cannot take."""
        raise NotImplementedError

    def inputs(self, picture: "Image") -> Any:
        return self.processor(images=[picture], return_tensors="pt")

    def features(self, model: Any, inputs: Any) -> Iterator[list["torch.Tensor"]]:
        """For one piece of the image after another, [tokens, hidden] in each of `VisionSpec.layers`."""
        raise NotImplementedError

    def _spec(self, matrices: int, others: int, patches: int, pixels: int, **fields: Any) -> VisionSpec:
        """The weights are those outside the layers, and `patches` the most that pass the layers at once."""
        layers, gated = getattr(self.vision, "num_hidden_layers", 0), fields.pop("gated", False)
        hidden, inner = (self.vision.hidden_size, self.vision.intermediate_size) if layers else (0, 0)
        return VisionSpec(
            image_token=self.config.image_token_id,
            matrix_weights=matrices + layers * hidden * (4 * hidden + (2 + gated) * inner),
            other_weights=others + layers * (4 * hidden if gated else 9 * hidden + inner),
            activation_bytes=4 * patches * (14 * hidden + (1 + 2 * gated) * inner) + _PIXEL_BYTES * pixels,
            **fields,
        )


@dataclass(frozen=True)
class ImageSupport:
    """Whether a served model reads images: it has either a tower and its spec, or the reason for refusing them."""

    tower: Tower | None = None
    spec: VisionSpec | None = None
    refusal: str | None = None  # a sentence for the caller
