"""DeepSeek V4's MTP head: one more block, which reads a token and the residual streams before it."""

from pathlib import Path
from typing import Any

import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperHead, apply_rotary_pos_emb

from engine.kernels.batch import Batch
from engine.kernels.interface import Backend, Linear, Norm
from engine.kernels.weight import packable
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.draft_head_rows import HiddenRows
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
        self, model: Any, block: Any, rows: HiddenRows, folder: Path, precision: Precision, backend: Backend
    ) -> None:
        config, checkpoint = model.config, Safetensors(folder)
        hidden, stem = config.hidden_size, (checkpoint.find(_STEM + "enorm.weight") or _STEM).partition("enorm")[0]

        def floats(name: str, *shape: int) -> torch.Tensor:
            return checkpoint.floats(stem + name, *shape).to(torch.float32, copy=True)

        def matrix(name: str) -> Linear:
            parts = [checkpoint.matrix(f"{stem}{name}.weight", hidden, hidden)]
            weight = packable(parts, getattr(torch, precision.dtype), backend.abilities.keeps_quantized)
            return backend.linear(weight, bits=precision.bits)

        self.rows, self._model, self._block, self._backend = rows, model, block, backend
        self._streams = config.hc_mult, hidden
        self._from_token, self._from_hidden = matrix("e_proj"), matrix("h_proj")
        self._token_norm, self._hidden_norm, self._norm = (
            Norm(floats(f"{name}.weight", hidden), config.rms_norm_eps) for name in ("enorm", "hnorm", "norm")
        )
        self._collapse = DeepseekV4HyperHead(config).requires_grad_(False)
        for name, parameter in self._collapse.named_parameters():
            parameter.data = floats(name.replace("hc_", "hc_head_"), *parameter.shape)

    def fill(self, batch: Batch, streams: torch.Tensor) -> None:
        """Stores the keys of a batch, of which the model's residual streams are given, before they are collapsed."""
        block, attention = self._block, self._block.self_attn
        x = self._join(batch, self.rows.advance(batch, streams.reshape(len(batch.tokens), -1)))
        keys = attention.kv_norm(attention.kv_proj(block.input_layernorm(block.attn_hc(x)[2])))
        attention.paged.store(apply_rotary_pos_emb(keys[:, None], *self._rotation(batch, x))[0, 0], batch)

    def forward(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        x = self._join(batch, before)
        rotation, mask = {"main": self._rotation(batch, x)}, {"sliding_attention": None}
        streams: torch.Tensor = self._block(x, position_embeddings=rotation, attention_mask=mask, batch=batch)
        return streams[0].flatten(1)

    def logits(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        collapsed = self._collapse(hidden.view(1, -1, *self._streams))[0]
        logits: torch.Tensor = self._model.lm_head(self._backend.norm(collapsed, self._norm))
        return logits

    def _join(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        """[1, rows, streams, hidden]. Each stream is projected alone, and the token is added to all."""
        token = self._from_token(self._model.model.embed_tokens(batch.tokens), self._token_norm)
        streams = self._from_hidden(before.view(-1, self._streams[1]), self._hidden_norm)
        return streams.view(1, -1, *self._streams) + token[:, None]

    def _rotation(self, batch: Batch, x: torch.Tensor) -> Any:
        return self._model.model.rotary_emb(x, position_ids=batch.positions[None].long(), layer_type="main")
