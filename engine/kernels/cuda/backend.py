"""The back end of Triton kernels, cuBLAS and CUDA graphs."""

import torch

from engine.kernels.batch import Batch
from engine.kernels.cuda.attention import PagedAttention
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.graphs import BoundBatch, FixedDecode, GraphCapture, buckets, uncaptured
from engine.kernels.cuda.linear import CudaLinear
from engine.kernels.cuda.logprobs import read_scores, score
from engine.kernels.cuda.norm import rms_norm
from engine.kernels.cuda.sample import sample
from engine.kernels.cuda.transfer import download, upload
from engine.kernels.interface import Activation, AttentionLayer, ConvLayer, Draw, Layers, Norm
from engine.kernels.reference.backend import ReferenceBackend
from engine.sampling import Logprob


class CudaBackend:
    name = "cuda"

    def __init__(self, card: Card, reserve_bytes: int, most_rows: int, fused: bool = True, graphs: bool = True) -> None:
        """Steps of up to `most_rows` rows are replayed as graphs, which only fused attention allows."""
        matmul = torch.backends.cuda.matmul  # by default, cuBLAS may round partial sums to 16 bits
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
        self.card, self.torch_device, self.fused = card, card.device, fused
        self.buckets = buckets(most_rows) if fused and graphs else []
        self._plain = ReferenceBackend()  # its torch runs on any device
        self.launches = self._plain.launches
        self._paged = PagedAttention(card.device, card.multiprocessors, reserve_bytes)
        self._capture = GraphCapture() if self.buckets and not card.interpreted else uncaptured

    def linear(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        gate: Activation | None = None,
        bits: int | None = None,
        for_attention: bool = False,
    ) -> CudaLinear:
        assert bits is None, "plan_on_gpu refuses it"
        return CudaLinear(self.torch_device, weight, bias, gate, narrow=for_attention and self.fused)

    def replayed(self, layers: Layers) -> Layers:
        return FixedDecode(layers, self.buckets, self._paged, self._capture, self.launches) if self.buckets else layers

    def norm(self, x: torch.Tensor, norm: Norm, add_to: torch.Tensor | None = None) -> torch.Tensor:
        return rms_norm(x, norm, torch.float32, add_to)

    def rotation(self, positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
        return self._plain.rotation(upload(positions, self.torch_device), frequencies, scale)

    def rope_and_store(
        self, qkv: torch.Tensor, rotation: torch.Tensor | None, layer: AttentionLayer, batch: Batch
    ) -> None:
        if self.fused:
            self._bound(batch).rope_and_store(qkv, rotation, layer)
        else:
            self._plain.rope_and_store(qkv, rotation, layer, batch)

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer, batch: Batch) -> torch.Tensor:
        if not self.fused:
            return self._plain.attention(qkv, layer, batch)
        self.launches["fused"] += 1
        return self._bound(batch).attention(qkv, layer)

    def short_conv(self, bcx: torch.Tensor, layer: ConvLayer, batch: Batch) -> torch.Tensor:
        raise AssertionError("plan_on_gpu refuses it")

    def sample(self, logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> list[int]:
        return download([sample(logits, vocabulary, draws)])[0] if draws else []

    def logprobs(self, logits: torch.Tensor, vocabulary: int, asks: list[tuple[int, int, int]]) -> list[Logprob]:
        if not asks:
            return []
        rows, tokens, _ = upload(torch.tensor(asks), self.torch_device).T
        counts = [count for _, _, count in asks]
        return read_scores(download(score(logits[rows], vocabulary, tokens, max(counts))), counts)

    def _bound(self, batch: Batch) -> PagedAttention:
        if not isinstance(batch, BoundBatch):
            self._paged.bind(batch)
        return self._paged
