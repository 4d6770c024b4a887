"""What the worker and the memory plan know of an embedding model. Needs no torch."""

import msgspec

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")  # classes in torch.nn


class Dense(msgspec.Struct, frozen=True, tag=True):
    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: str


class Normalize(msgspec.Struct, frozen=True, tag=True):
    pass


class EncoderSpec(msgspec.Struct, frozen=True, kw_only=True):
    folder: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    max_tokens: int  # in one input
    weight_bytes: int
    poolings: tuple[str, ...]  # their results are laid end to end
    head: tuple[Dense | Normalize, ...]  # what follows the pooling
    trusted: bool = False  # whether the Python that comes with the model may run

    @property
    def dimensions(self) -> int:
        widths = [layer.outputs for layer in self.head if isinstance(layer, Dense)]
        return widths[-1] if widths else self.hidden_size * len(self.poolings)

    def activation_bytes(self, piece_tokens: int) -> int:
        """One layer's float32 rows for the largest piece, and the attention scores of a padded one."""
        row = 8 * self.hidden_size + 3 * self.intermediate_size
        return 4 * (max(piece_tokens, self.max_tokens) * row + self.heads * piece_tokens**2)
