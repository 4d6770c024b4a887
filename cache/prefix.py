"""Finds cached blocks by the tokens that lead up to them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from cache.layout import BLOCK_TOKENS

Key = tuple[int, bytes]  # a layer group, and the hash of all tokens up to a boundary in the block


def extend_hashes(
    hashes: list[bytes], tokens: list[int], upto: int, scope: bytes, contents: Mapping[int, bytes]
) -> None:
    """Adds the chained hash of each further full block within `tokens[:upto]`. The chain starts from the scope."""
    for start in range(len(hashes) * BLOCK_TOKENS, upto - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        parent = hashes[-1] if hashes else hashlib.sha256(b"scope:" + scope).digest()
        own_tokens = array("I", tokens[start : start + BLOCK_TOKENS]).tobytes()
        own_images = contents.get(len(hashes), b"")
        hashes.append(hashlib.sha256(parent + own_tokens + own_images).digest())


@dataclass(slots=True, eq=False)
class Publication:
    """A block's time in the index. While the same one stands, the block's published bytes do not change."""

    block: int
    keys: list[Key]  # several for a block of compressed rows


class PrefixIndex:
    """The published blocks, and the order in which to evict those that no sequence holds."""

    def __init__(self) -> None:
        self._blocks: dict[Key, int] = {}
        self._publications: dict[int, Publication] = {}
        self.keys = self._blocks.keys()
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.passing: set[int] = set()  # their publisher may still take these back

    def __contains__(self, block: int) -> bool:
        return block in self._publications

    def find(self, key: Key) -> int | None:
        """The block that is published under this key, if any."""
        return self._blocks.get(key)

    def publication(self, key: Key) -> Publication | None:
        """The publication that stands under this key, if any. Any thread may ask."""
        found = self._publications.get(self._blocks.get(key, -1))
        return found if found and key in found.keys else None

    def publish(self, key: Key, block: int, passing: bool = False) -> None:
        """Makes a block findable under this key, unless another block has the key already.

        One that is published in `passing` may be taken back, until somebody publishes the key for good.
        """
        if key not in self._blocks:
            self._blocks[key] = block
            self._publications.setdefault(block, Publication(block, [])).keys.append(key)
            if passing:
                self.passing.add(block)
        elif not passing:
            self.passing.discard(self._blocks[key])

    def withdraw(self, block: int) -> None:
        """Takes a block out of the index, under all its keys."""
        self.passing.discard(block)
        for key in self._publications.pop(block).keys:
            del self._blocks[key]

    def clear(self) -> list[int]:
        """Withdraws every block, and returns those that were idle."""
        idle = list(self.idle)
        for table in (self._blocks, self._publications, self.idle, self.passing):
            table.clear()
        return idle

    def evict(self) -> int:
        """Withdraws the idle block that was used least recently, and returns it."""
        block, _ = self.idle.popitem(last=False)
        self.withdraw(block)
        return block
