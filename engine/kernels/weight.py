"""A matrix on its way from a checkpoint's reader to a back end, whichever container it came from."""

from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class Weight:
    """Each value is its code times its group's scale, plus the group's offset. Floats are their own codes."""

    codes: torch.Tensor  # [outputs, inputs]
    format: str = "float"
    scales: torch.Tensor | None = None  # [outputs, groups]
    offsets: torch.Tensor | None = None

    @classmethod
    def stacked(cls, parts: list[Self]) -> Self:
        """One matrix of parts in one format."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(*((part.codes, part.scales, part.offsets) for part in parts), strict=True)
        codes, scales, offsets = (None if each[0] is None else torch.cat(each) for each in fields)
        assert codes is not None
        return cls(codes, parts[0].format, scales, offsets)

    def widened(self, dtype: torch.dtype) -> Self:
        """The same values as floats."""
        if self.scales is None:
            return type(self)(self.codes.to(dtype))
        values = self.codes.view(*self.scales.shape, -1) * self.scales[..., None].float()
        return type(self)((values if self.offsets is None else values + self.offsets[..., None]).flatten(1).to(dtype))
