"""The shape of a recurrent layer, and where things lie in its rows and its state. Needs no torch.

A head's state is a [key_size, value_size] matrix S. For each token, S = decay * S + key * change, and the result is
query S. In Mamba-2 the change is step * value. In a gated delta layer it is strength * (value - decay * key S).
"""

from typing import NamedTuple

import msgspec

MOST_TAPS = 16
_STRIP = 16  # a head's values are padded to a multiple of this in the state


class Columns(NamedTuple):
    """Where the parts of a projected row begin."""

    gates: int
    channels: int  # that are convolved
    queries: int  # these three are counted within the channels
    keys: int
    values: int


class Recurrence(msgspec.Struct, frozen=True):
    """The sizes of a gated delta or Mamba-2 layer.

    A gated delta row is [queries, keys, values, gates, strengths, steps]. Mamba-2's is [gates, values, keys, queries,
    steps], which it calls z, x, B, C and dt.
    """

    delta: bool  # a gated delta layer, and not Mamba-2
    key_heads: int  # Mamba-2's groups
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    norm_size: int  # the values that are normed together
    tiled: bool = False  # value heads take the key heads in turns, rather than neighbours sharing one
    step_limits: tuple[float, float] = (0.0, 3e38)

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def columns(self) -> Columns:
        keys, values = self.keys, self.values
        if self.delta:
            return Columns(gates=self.channels, channels=0, queries=0, keys=keys, values=2 * keys)
        return Columns(gates=0, channels=values, queries=values + keys, keys=values, values=0)

    @property
    def input_floats(self) -> int:
        """The floats that are kept to replay a token: all of its row but the gates."""
        scalars = 2 if self.delta else 1  # for each head: a strength and a step, or only a step
        return self.channels + scalars * self.value_heads

    @property
    def matrix_floats(self) -> int:
        """The floats of all heads' state matrices, with their padding."""
        return self.value_heads * self.key_size * -(-self.value_size // _STRIP) * _STRIP

    def slots(self, rollback: int) -> int:
        """Returns the length of the ring of recent inputs, which follows the matrices in the state.

        The inputs of position `p` are its entry `p % slots`.
        """
        return max(1, self.taps - 1 + rollback)

    def state_bytes(self, rollback: int) -> int:
        return 4 * (self.matrix_floats + self.slots(rollback) * self.input_floats)
