"""A base model's matrix together with what its adapters add."""

from dataclasses import dataclass

import torch
from safetensors import safe_open

from config.errors import StartupError
from engine.kernels.interface import Activation, Backend, Factors, Linear, LowRank, Norm
from engine.kernels.recurrence import Recurrence
from engine.models.checkpoints.paired_rows import halves_order, is_paired
from engine.models.layers.attention import Attention
from engine.models.layers.kind import Kind, Matrix
from engine.models.layers.recurrent import GatedDelta
from engine.models.spec import AdapterPair, AdapterSpec

_BY_VALUE_HEAD = ("state_value", "state_gate", "strengths", "steps")


@dataclass(frozen=True)
class AdaptedProjection:
    """A linear layer that adds each row's own adapter to the base's result.

    The base is packed without its activation, since that comes after the adapters' part.
    """

    backend: Backend
    base: Linear
    low_rank: LowRank
    activation: Activation | None

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        assert add_to is None or self.activation is None
        out = self.base(x, norm, add_to)
        self.low_rank(x, norm, out)
        return out if self.activation is None else self.backend.activate(out, self.activation)


def read_factors(
    adapter: AdapterSpec, layer: int | None, key: str, matrix: Matrix, mixer: Kind | None
) -> list[Factors]:
    """Reads what an adapter adds to one matrix, with rows and columns in the order of the base's."""
    factors = []
    for pair in adapter.pairs:
        if pair.layer != layer or pair.matrix != key:
            continue
        down = _read(adapter, f"{pair.module}.lora_A.weight")
        up = _read(adapter, f"{pair.module}.lora_B.weight")
        if pair.interleaved:
            up = up[role_order(list(pair.roles.values()), matrix.heads)]
        if isinstance(mixer, Attention) and is_paired(mixer):
            up = up[halves_order(mixer, pair.roles)]
        if isinstance(mixer, GatedDelta) and mixer.shape.tiled:
            down, up = _as_tiled(down, up, pair, mixer.shape)
        factors.append(Factors(down, up, pair.column, pair.scale))
    return factors


def role_order(sizes: list[int], heads: int) -> torch.Tensor:
    """Returns the stored row for each of ours, in a tensor where roles of these sizes take turns head by head."""
    turns = torch.arange(sum(sizes)).view(heads, -1)
    return torch.cat([role.flatten() for role in torch.split(turns, [size // heads for size in sizes], dim=1)])


def _read(adapter: AdapterSpec, name: str) -> torch.Tensor:
    with safe_open(adapter.file, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name).clone()
    if not tensor.isfinite().all():
        raise StartupError(f"The adapter {adapter.name!r} is damaged: {name} holds values that are not finite.")
    return tensor


def _as_tiled(
    down: torch.Tensor, up: torch.Tensor, pair: AdapterPair, shape: Recurrence
) -> tuple[torch.Tensor, torch.Tensor]:
    """Reorders an adapter's value heads for a gated delta layer, as a GGUF has reordered the base's."""

    def tiled(rows: torch.Tensor) -> torch.Tensor:
        heads = rows.reshape(shape.key_heads, shape.value_heads // shape.key_heads, -1, rows.shape[1])
        return heads.transpose(0, 1).flatten(0, 2)

    parts = zip(pair.roles, torch.split(up, list(pair.roles.values())), strict=True)
    up = torch.cat([tiled(rows) if role in _BY_VALUE_HEAD else rows for role, rows in parts])
    if "state_output" in pair.roles:
        down = tiled(down.T).T
    return down, up
