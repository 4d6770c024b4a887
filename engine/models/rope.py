"""RoPE's frequencies, fixed at start."""

from pathlib import Path

import torch

from engine.models.spec import Rope


def frequencies(rope: Rope, folder: Path, context: int) -> tuple[torch.Tensor, float]:
    """Radians per position for each pair of dimensions, and the factor on cosines and sines."""
    if rope.type == "default":  # spares most models the seconds that importing transformers takes
        return 1.0 / rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims), 1.0
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[rope.type](AutoConfig.from_pretrained(folder), seq_len=context)
