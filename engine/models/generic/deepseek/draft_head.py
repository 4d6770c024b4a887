"""DeepSeek V4's MTP head: one more block, which reads a token and the residual streams before it."""

from pathlib import Path
from typing import Any

import torch

from engine.kernels.batch import Batch
from engine.kernels.interface import Backend, Linear, Norm
from engine.kernels.weight import packable
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.draft_head_rows import HiddenRows
from engine.models.generic.deepseek.attention import Rotations, rotations_of
from engine.models.generic.deepseek.block import Block, stream_mixer
from engine.models.precision import Precision

_STEM = "mtp.0."


def append_block(config: Any) -> dict[str, str]:
    """Has transformers load the head's block as the model's last layer, and returns the renaming for that."""
    renames = {r"^(?:model\.)?mtp\.0\.(?=attn|ffn|hc_attn|hc_ffn)": f"model.layers.{config.num_hidden_layers}."}
    config.layer_types = [*config.layer_types, "sliding_attention"]
    config.mlp_layer_types = [*config.mlp_layer_types, "moe"]
    config.num_hidden_layers += 1
    return renames


class DeepseekHead:
    def __init__(
        self, model: Any, block: Block, rows: HiddenRows, folder: Path, precision: Precision, backend: Backend
    ) -> None:
        config, checkpoint = model.config, Safetensors(folder)
        hidden, stem = config.hidden_size, (checkpoint.find(_STEM + "enorm.weight") or _STEM).partition("enorm")[0]

        def floats(name: str, *shape: int) -> torch.Tensor:
            return checkpoint.floats(stem + name, *shape).to(torch.float32, copy=True)

        def matrix(name: str) -> Linear:
            parts = [checkpoint.matrix(f"{stem}{name}.weight", hidden, hidden)]
            weight = packable(parts, getattr(torch, precision.dtype), backend.abilities.keeps_quantized)
            return backend.linear(weight, bits=precision.bits)

        self.rows, self._block, self._backend, self._rotary = rows, block, backend, model.model.rotary_emb
        self._embeddings: Linear = model.model.embed_tokens.packed
        self._head: Linear = model.lm_head.packed
        self._from_token, self._from_hidden = matrix("e_proj"), matrix("h_proj")
        self._token_norm, self._hidden_norm, self._norm = (
            Norm(floats(f"{name}.weight", hidden), config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")
        )
        n = config.hc_mult
        reading = floats("hc_head_fn", n, n * hidden), floats("hc_head_scale", 1), floats("hc_head_base", n)
        self._reader = stream_mixer(config, backend, *reading)

    def fill(self, batch: Batch, streams: torch.Tensor, rotations: Rotations) -> None:
        """Stores the keys of a batch, of which the model's residual streams are given, before they are collapsed."""
        self._block.store(self._join(batch, self.rows.advance(batch, streams)), batch, rotations)

    def forward(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        return self._block(self._join(batch, before), batch, rotations_of(batch, self._rotary, self._backend))

    def logits(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        return self._head(self._reader.collapse(hidden)[0], self._norm)

    def _join(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        """Each stream is projected alone, and the token is added to all."""
        token = self._from_token(self._embeddings.embed(batch.tokens), self._token_norm)
        rows, hidden = token.shape
        streams = self._from_hidden(before.view(-1, hidden), self._hidden_norm)
        return (streams.view(rows, -1, hidden) + token[:, None]).flatten(1)
