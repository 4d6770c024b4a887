"""What an encoder needs of the layers before its pooling."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch


class Input(NamedTuple):
    tokens: list[int]
    unpooled: int = 0  # the leading tokens that pooling leaves out
    second: int | None = None  # where the tokens of the second type begin


class Body(Protocol):
    @property
    def progress(self) -> int:
        """Grows layer by layer."""

    def hidden(self, inputs: list[Input], only: int | None) -> list["torch.Tensor"]:
        """Each input's last rows. With `only`, which is 0 or -1, just that one."""
