"""A layer: attention and then experts, each of which reads and writes all of a token's residual streams."""

from typing import Any

import torch

from engine.kernels.batch import Batch
from engine.kernels.hyper_connection import HyperConnection, StreamMixer
from engine.kernels.interface import Backend
from engine.models.generic.deepseek.attention import Attention, Rotations, norm_of
from engine.models.generic.deepseek.mixture import Mixture


def stream_mixer(
    config: Any, backend: Backend, matrix: torch.Tensor, scales: torch.Tensor, base: torch.Tensor
) -> StreamMixer:
    """A checkpoint has one scale for reading, and in a layer two more, for adding and for passing on."""
    n = config.hc_mult
    each = scales.repeat_interleave(torch.tensor([n, n, n * n][: len(scales)]))
    constants = config.hc_sinkhorn_iters, config.hc_eps, config.rms_norm_eps
    return backend.stream_mixer(HyperConnection(n, config.hidden_size, matrix, each, base, *constants))


class Block:
    """Streams are [rows, streams * hidden]."""

    def __init__(self, module: Any, attention: Attention, config: Any, backend: Backend) -> None:
        self._backend, self._attention, self._mixture = backend, attention, Mixture(module.mlp, backend)
        self._attention_norm, self._mixture_norm = map(
            norm_of, (module.input_layernorm, module.post_attention_layernorm)
        )
        self._around_attention, self._around_mixture = (
            stream_mixer(config, backend, each.fn, each.scale, each.base) for each in (module.attn_hc, module.ffn_hc)
        )

    def store(self, streams: torch.Tensor, batch: Batch, rotations: Rotations) -> None:
        """Only writes to the cache."""
        x, _ = self._around_attention.collapse(streams)
        self._attention.store(self._backend.norm(x, self._attention_norm), batch, rotations)

    def __call__(self, streams: torch.Tensor, batch: Batch, rotations: Rotations) -> torch.Tensor:
        x, weights = self._around_attention.collapse(streams)
        x = self._attention(self._backend.norm(x, self._attention_norm), batch, rotations)
        streams = self._around_attention.expand(streams, weights, x)
        x, weights = self._around_mixture.collapse(streams)
        x = self._mixture(self._backend.norm(x, self._mixture_norm), batch.tokens)
        return self._around_mixture.expand(streams, weights, x)
