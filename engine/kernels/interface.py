"""What a back end provides. Activations are contiguous float32 rows; weights and the cache have the model's dtype.

A back end may narrow the rows that only its own calls read: gated results, and attention's input and output.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from cache.layout import LayerPlace, RollingKind
from engine.kernels.abilities import Abilities
from engine.kernels.compressed import CompressedLayer, PagedCompressed
from engine.kernels.hyper_connection import HyperConnection, StreamMixer
from engine.kernels.recurrence import Recurrence
from engine.sampling import Cutoffs, Logprob
from engine.token_lists import Mask, TokenBias

if TYPE_CHECKING:  # the kinds of layer import this, and the front end plans with those
    import torch

    from engine.kernels.batch import Batch
    from engine.kernels.weight import Weight

# clamped_silu is g * sigmoid(1.702 * g) * (x + 1), of a gate g of at most CLAMP and an x within that of 0.
Activation = Literal["silu", "gelu_tanh", "relu2", "clamped_silu", "ungated_gelu", "ungated_gelu_tanh"]
CLAMP, CLAMPED_SLOPE = 7.0, 1.702
MAX_HEAD_SIZE, MAX_LATENT_SIZE = 512, 576
# These apply to a whole result. The others gate its second half by its first.
UNGATED = ("relu2", "ungated_gelu", "ungated_gelu_tanh")
LaterScores = Callable[[], list[Logprob]]
# Layers of a model: they update their first input, the hidden rows, in place, and return it.
Layers = Callable[["Batch", list["torch.Tensor"]], "torch.Tensor"]


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS norm."""

    weight: torch.Tensor  # float32
    eps: float


@dataclass(frozen=True, slots=True, eq=False)
class AttentionLayer:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    dtype: torch.dtype  # of the cache; int8 has a scale for each token and head
    place: LayerPlace
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None
    query_norm: Norm | None = None  # over each head, before RoPE
    key_norm: Norm | None = None
    gated: bool = False  # a row has as many gates after its queries, and their sigmoids multiply the result
    first: int = 0  # no token sees the positions before this one
    projected: int = 2  # 1 where a row has no values, which are then made of its keys, and 0 where it has neither
    value_norm: Norm | None = None
    sinks: torch.Tensor | None = None  # a score for each head, of a position without a value
    # Above 0, a token has one key for all heads. So many leading dimensions are normed and are also its value, and the
    # others rotate. `rope_and_store` then takes rows of keys alone, and `attention` rows of rotated queries alone.
    latent: int = 0
    paired: bool = False  # there, RoPE turns neighbours together
    both_ways: bool = False  # a token also sees those after it, up to `Batch.reaches`


@dataclass(frozen=True, slots=True)
class ConvLayer:
    weight: torch.Tensor  # float32 [taps, channels]; the last tap is the token's own
    bias: torch.Tensor | None
    kind: RollingKind
    place: LayerPlace


@dataclass(frozen=True, slots=True, eq=False)
class RecurrentLayer:
    shape: Recurrence
    place: LayerPlace
    rollback: int
    taps: torch.Tensor  # float32 [taps, channels]; the last tap is the token's own
    taps_bias: torch.Tensor | None
    rates: torch.Tensor  # a head's state decays by exp(rate * step), with step = softplus(its input + step_bias)
    step_bias: torch.Tensor
    skip: torch.Tensor | None  # Mamba-2 adds this much of each head's values to its result
    norm: Norm  # with a weight for every value of every head


class Routing(msgspec.Struct, frozen=True):
    """How a row's logits choose its experts. Ties go to the lower index."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1  # of neighbours. Only the `kept_groups` whose two best add up to the most can be chosen from.
    kept_groups: int = 1
    normalize: bool = True  # divides the chosen scores by their sum plus `eps`
    eps: float = 0.0
    scale: float = 1.0


class Scaling(NamedTuple):
    """Factors on some tokens' logits, by their sign."""

    tokens: NDArray[np.int64]  # no token twice
    positive: float
    negative: float


class CutoffChain(NamedTuple):
    """Further cutoffs, with the usual ones among which they take their turn. The draw then has none of its own."""

    cutoffs: Cutoffs
    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Adjustment(NamedTuple):
    """What is done to a copy of one row of logits before a draw, in this order."""

    mask: Mask | None  # the other tokens become -inf
    bias: TokenBias
    penalized: NDArray[np.int64] = np.empty(0, np.int64)  # no token twice
    repetition: float = 1.0  # divides their positive logits, and multiplies the negative
    less: NDArray[np.float64] = np.empty(0)  # is then taken off each
    scalings: tuple[Scaling, ...] = ()
    chain: CutoffChain | None = None


class Draw(NamedTuple):
    """How to choose a token from one row of logits."""

    row: int
    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    key: int  # 64 bits that fix the random numbers
    adjustment: Adjustment | None = None
    logprobs: int | None = None  # how many alternatives to give with the token's own logprob


class Factors(NamedTuple):
    """An adapter adds `scale * x @ down.T @ up.T` to a result, from `column` on."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [width, rank]
    column: int
    scale: float


class LowRank(Protocol):
    def __call__(self, x: torch.Tensor, norm: Norm | None, out: torch.Tensor) -> None:
        """Adds to each row of `out` what its adapter makes of its row of `x`, normalized first if asked."""


class Projection(Protocol):
    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        """Multiplies the rows, normalized first if asked. With `add_to`, adds the result to it in place."""


class Linear(Projection, Protocol):
    """A packed weight matrix."""

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        """Rows of the matrix, so that a tied head and its embeddings are stored once."""

    def leading(self, outputs: int) -> Linear:
        """Its first outputs alone, over the same memory. Like `embed`, it is for a plain matrix in one format."""


class HeadLinear(Protocol):
    def __call__(self, x: torch.Tensor, rotation: torch.Tensor | None = None) -> torch.Tensor:
        """Each head of a row times its own matrix. Its `rotary` last columns are rotated, and follow its result."""


class RoutedExperts(Protocol):
    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The weighted sum of each row's experts. `shared` is added times the sigmoid of one more column of logits."""


class Backend(Protocol):
    name: str
    abilities: Abilities
    torch_device: torch.device  # of activations, norms and the cache; a batch stays on the host
    launches: dict[str, int]  # of attention, by path
    draws_ahead: bool  # whether a draw that may go unused is cheaper than waiting for the one before it
    word_attention: bool  # whether a 16-bit cache holds integers, where the size of its heads is a multiple of 16

    def linear(
        self,
        weight: Weight | list[Weight],
        bias: torch.Tensor | None = None,
        gate: Activation | None = None,
        bits: int | None = None,
        for_attention: bool = False,
    ) -> Linear:
        """Packs what `packable` gave. With `gate`, the result is gate(first half) times the second half.

        With `bits`, 8 or 4, floats are quantized. With `for_attention`, only attention reads the result.
        """

    def experts(
        self,
        experts: list[tuple[Linear, Linear]],
        routing: Routing,
        bias: torch.Tensor | None,
        scales: torch.Tensor | None = None,
    ) -> RoutedExperts:
        """Each expert is its first matrix, with the activation, and its second.

        `bias` counts only for the choice, and `scales` only for the weights.
        """

    def low_rank(self, adapters: list[list[Factors]], inputs: int, outputs: int, dtype: torch.dtype) -> LowRank:
        """Packs what each adapter adds to one matrix."""

    def choose_adapters(self, adapters: list[int]) -> None:
        """Gives each row its adapter, or -1 for none, in every `LowRank` from here on."""

    def head_linear(self, heads: list[Linear], rotary: int = 0, paired: bool = False) -> HeadLinear: ...

    def compressed(self, layer: CompressedLayer) -> PagedCompressed: ...

    def stream_mixer(self, connection: HyperConnection) -> StreamMixer: ...

    def replayed(self, layers: Layers) -> Layers:
        """The same function, perhaps with less overhead. Its result is good until the next call.

        `layers` must make the same back-end calls for every batch, and touch its tensors in no other way.
        """

    def norm(self, x: torch.Tensor, norm: Norm, add_to: torch.Tensor | None = None) -> torch.Tensor: ...

    def layer_norm(self, x: torch.Tensor, norm: Norm, bias: torch.Tensor) -> torch.Tensor:
        """With the mean taken off first, and a bias."""

    def activate(self, x: torch.Tensor, activation: Activation) -> torch.Tensor:
        """What `linear` would have made of this result with that `gate`."""

    def scale(self, x: torch.Tensor, factor: float, capped: bool = False) -> None:
        """Multiplies in place. With `capped`, it makes factor * tanh(x / factor)."""

    def gate(self, x: torch.Tensor, activation: Activation, gated: torch.Tensor, first: int) -> None:
        """Replaces x with its activation, times as many columns of `gated` from `first` on."""

    def rotation(self, positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
        """RoPE's [rows, 2 * frequencies] table: cosines, then sines."""

    def rope_and_store(
        self, qkv: torch.Tensor, rotation: torch.Tensor | None, layer: AttentionLayer, batch: Batch
    ) -> None:
        """Normalizes and rotates queries and keys in place, then writes keys and values to the cache."""

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer, batch: Batch) -> torch.Tensor:
        """Causal attention of the queries in `qkv` over the cache: [rows, heads * head_size]."""

    def short_conv(self, bcx: torch.Tensor, layer: ConvLayer, batch: Batch) -> torch.Tensor:
        """C * conv(B * x) for rows of [B, C, x]. Reads its history from the rolling window, and advances that."""

    def recur(self, rows: torch.Tensor, layer: RecurrentLayer, batch: Batch) -> torch.Tensor:
        """Convolves, recurs, gates and norms: [rows, values]. Leaves the states that the batch asks for."""

    def draw(self, logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> list[tuple[int, Logprob | None]]:
        """One token below `vocabulary` for each draw, or -1 where the row has NaN or allows no token.

        Logprobs are those of the logits as given, which stay as they were.
        """

    def score(self, logits: torch.Tensor, vocabulary: int, tokens: list[int], count: int) -> LaterScores:
        """Each row's logprob of its token, with the `count` likeliest. A device sends them back with the next draw."""

    def wait(self) -> None:
        """Returns once all that was launched has run. It raises if a fault has left the device unusable."""
