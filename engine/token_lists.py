"""A request's lists of tokens, which may be as long as the vocabulary.

They are packed once, in the front end, so that neither sending them nor any step costs Python for each token.
"""

from collections.abc import Collection, Mapping
from typing import Self

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint8]  # a bit for each token, the lowest bit first


class TokenSet:
    def __init__(self, data: bytes = b"") -> None:
        self.data = data  # a mask, up to the last member

    @classmethod
    def of(cls, tokens: Collection[int]) -> Self:
        return cls(np.packbits(np.bincount(np.fromiter(tokens, np.int64)) > 0, bitorder="little").tobytes())

    def __contains__(self, token: int) -> bool:
        return token >> 3 < len(self.data) and bool(self.data[token >> 3] >> (token & 7) & 1)

    def mask(self, vocabulary: int, size: int) -> Mask:
        """In `size` bytes, the members below `vocabulary`."""
        whole = vocabulary >> 3
        mask = np.frombuffer(bytearray(self.data[: whole + 1].ljust(size, b"\0")[:size]), np.uint8)
        mask[whole : whole + 1] &= (1 << (vocabulary & 7)) - 1
        return mask


class TokenBias:
    def __init__(self, data: bytes = b"") -> None:
        self.data = data  # the tokens as int32, and then what is added to each as float32
        self._rows: dict[int, NDArray[np.float32]] = {}

    @classmethod
    def of(cls, bias: Mapping[int, float]) -> Self:
        return cls(np.fromiter(bias, np.int32).tobytes() + np.fromiter(bias.values(), np.float32).tobytes())

    def __bool__(self) -> bool:
        return bool(self.data)

    def plus(self, more: Mapping[int, float]) -> Self:
        """With these amounts added."""
        tokens, values = np.frombuffer(self.data, np.int32).reshape(2, -1)
        every = np.concatenate([tokens, np.fromiter(more, np.int32)])
        amounts = np.concatenate([values.view(np.float32), np.fromiter(more.values(), np.float32)])
        unique, places = np.unique(every, return_inverse=True)
        return type(self)(unique.tobytes() + np.bincount(places, amounts).astype(np.float32).tobytes())

    def row(self, vocabulary: int) -> NDArray[np.float32]:
        """What is added to each token below `vocabulary`."""
        if vocabulary not in self._rows:
            tokens, values = np.frombuffer(self.data, np.int32).reshape(2, -1)
            row = self._rows[vocabulary] = np.zeros(vocabulary, np.float32)
            row[tokens[tokens < vocabulary]] = values.view(np.float32)[tokens < vocabulary]
        return self._rows[vocabulary]
