"""Takes the blocks of GGUF's IQ1, IQ2 and IQ3 types apart, into codes and their factors.

A block has 256 weights. Each run of 4 or 8 is a point of a fixed grid, which the block names by its index, with signs
or a shift of an eighth beside it. A grid has so few different numbers that each weight becomes a code in a table.
Every product of the factors fits a float32, so no value is rounded, in whichever order they are multiplied.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # [blocks, some bytes of each]
Fields = tuple[NDArray[Any] | None, ...]  # in the order of `Codes`

_BYTES = np.arange(256, dtype=np.uint8)
_BITS = np.unpackbits(_BYTES[:, None], axis=1, bitorder="little")
# For each byte of signs, what turns eight codes to the negative half of their table.
_NEGATIONS = (_BITS << 3).view(np.uint64)[:, 0]
# Where only seven signs are stored, the eighth makes the number of negative weights even.
_WITH_EIGHTH_SIGN = _BYTES[:128] | _BITS[:128].sum(axis=1, dtype=np.uint8) % 2 << 7


@cache
def _grid(name: str) -> NDArray[Any]:
    """Returns a type's grid, each point as one word.

    The word has a byte for each of the point's numbers, which is its rank among the grid's different numbers.
    """
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    ranks: Bytes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return ranks.view(f"u{ranks.shape[1]}")[:, 0]


def _words(packed: Bytes, dtype: type[np.generic]) -> NDArray[Any]:
    return np.ascontiguousarray(packed).view(dtype)


def _bit_fields(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint16]:
    """The lowest `count` fields of each word, the lowest first."""
    fields: NDArray[Any] = words[:, :, None] >> np.arange(0, bits * count, bits, dtype=words.dtype) & 2**bits - 1
    return fields.astype(np.uint16).reshape(len(words), -1)


def _scale(halves: Bytes, factor: float) -> NDArray[np.float32]:
    """Returns float16 scales times a factor, as float32: the product can be too small or too fine for a float16."""
    return _words(halves, np.float16).astype(np.float32) * np.float32(factor)


def _odd(numbers: NDArray[Any]) -> NDArray[np.int8]:
    """The fine scales that 0, 1, 2 and so on stand for: 1, 3, 5."""
    return np.asarray(2 * numbers + 1, np.int8)


def _signed_codes(name: str, points: NDArray[Any], signs: NDArray[Any]) -> Bytes:
    """Returns the codes of the grid's points with their signs. `signs` has a byte for each eight weights."""
    codes: NDArray[np.uint64] = _grid(name).take(points).view(np.uint64) | _NEGATIONS.take(signs)
    return codes.view(np.uint8)


def _signs_and_scales(words: NDArray[np.uint32]) -> tuple[Bytes, NDArray[np.int8]]:
    """Returns the signs and fine scales of the XXS types. A word has four times seven signs, and a scale on top."""
    return _WITH_EIGHTH_SIGN.take(_bit_fields(words, 7, 4)), _odd(words >> 28)


def _iq2_xxs(blocks: Bytes) -> Fields:
    words = _words(blocks[:, 2:], np.uint32)
    points = np.ascontiguousarray(words[:, ::2]).view(np.uint8)
    signs, fine = _signs_and_scales(words[:, 1::2])
    return _signed_codes("IQ2_XXS", points, signs), _scale(blocks[:, :2], 1 / 8), None, fine


def _iq2_xs(blocks: Bytes) -> Fields:
    words = _words(blocks[:, 2:66], np.uint16)
    codes = _signed_codes("IQ2_XS", words & 511, _WITH_EIGHTH_SIGN.take(words >> 9))
    return codes, _scale(blocks[:, :2], 1 / 8), None, _odd(_bit_fields(blocks[:, 66:], 4, 2))


def _iq2_s(blocks: Bytes) -> Fields:
    points = blocks[:, 2:34] | _bit_fields(blocks[:, 66:74], 2, 4) << 8
    codes = _signed_codes("IQ2_S", points, blocks[:, 34:66])
    return codes, _scale(blocks[:, :2], 1 / 8), None, _odd(_bit_fields(blocks[:, 74:], 4, 2))


def _iq3_xxs(blocks: Bytes) -> Fields:
    signs, fine = _signs_and_scales(_words(blocks[:, 66:], np.uint32))
    return _signed_codes("IQ3_XXS", blocks[:, 2:66], signs), _scale(blocks[:, :2], 1 / 4), None, fine


def _iq3_s(blocks: Bytes) -> Fields:
    points = blocks[:, 2:66] | _bit_fields(blocks[:, 66:74], 1, 8) << 8
    codes = _signed_codes("IQ3_S", points, blocks[:, 74:106])
    return codes, blocks[:, :2], None, _odd(_bit_fields(blocks[:, 106:], 4, 2))


def _iq1_s(blocks: Bytes) -> Fields:
    """Unpacks IQ1_S, in which a group's numbers are -1, 0 and 1, all shifted up or down by an eighth.

    Shifted up, they are the codes 0, 1 and 2 less 7/8. Shifted down, they are the negatives of the same.
    """
    words = _words(blocks[:, 34:], np.uint16)
    points = blocks[:, 2:34] | _bit_fields(words, 3, 4) << 8
    ranks = _grid("IQ1_S").take(points).view(np.uint8).reshape(len(blocks), 8, 32)
    down = (words >> 15) == 1
    size = _odd((words >> 12) & 7)
    codes = np.where(down[:, :, None], 2 - ranks, ranks)
    fine = np.where(down, -size, size)
    return codes, blocks[:, :2], _scale(blocks[:, :2], -7 / 8), fine, fine


def _iq1_m(blocks: Bytes) -> Fields:
    """Unpacks IQ1_M, in which each run of eight has a shift of its own.

    The scale lies in the top four bits of each of the last four words.
    """
    nibbles = _bit_fields(blocks[:, 32:48], 4, 2)
    words = _words(blocks[:, 48:], np.uint16)
    points = blocks[:, :32] | (nibbles & 7) << 8
    codes = _grid("IQ1_M").take(points) | _NEGATIONS.take(np.where(nibbles & 8, 0xFF, 0))
    scale = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), axis=1, keepdims=True)
    return codes.view(np.uint8), _scale(scale.view(np.uint8), 1 / 8), None, _odd(_bit_fields(words, 3, 4))


GRID_TYPES: dict[str, Callable[[Bytes], Fields]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
