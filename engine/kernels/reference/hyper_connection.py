"""Hyper-connections in plain torch."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from engine.kernels.hyper_connection import HyperConnection


@dataclass(frozen=True)
class ReferenceStreamMixer:
    connection: HyperConnection

    def collapse(self, streams: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        own, n = self.connection, self.connection.streams
        mixes = functional.rms_norm(streams, [n * own.size], eps=own.norm_eps) @ own.matrix.T * own.scales + own.base
        reading, adding, passing = mixes.tensor_split([n, 2 * n], 1)
        reading.sigmoid_().add_(own.eps)
        if adding.numel():
            adding.sigmoid_().mul_(2)
            square = passing.view(-1, n, n).softmax(2) + own.eps
            for dimension in [1, *[2, 1] * (own.iterations - 1)]:
                square /= square.sum(dimension, keepdim=True) + own.eps
            passing.copy_(square.flatten(1))
        return (reading[..., None] * streams.view(-1, n, own.size)).sum(1), mixes

    def expand(self, streams: torch.Tensor, weights: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        n = self.connection.streams
        _, adding, passing = weights.tensor_split([n, 2 * n], 1)
        return (adding[..., None] * x[:, None] + passing.view(-1, n, n).mT @ streams.view(len(x), n, -1)).flatten(1)
