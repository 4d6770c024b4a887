"""Swaps the back end's packed matrices into a transformers model, and widens all else to float32."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from engine.kernels.interface import Backend, Linear

_ROUTERS = ("gate", "router")  # small, and their rounding would send tokens to other experts


class _PackedEmbedding(nn.Embedding):
    packed: Linear

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.packed.embed(tokens.reshape(-1).int().contiguous()).view(*tokens.shape, -1)


def packed_parameters(model: Any) -> set[torch.Tensor]:
    return {getattr(module, name) for module, names in _matrices(model) for name in names}


def pack(
    model: Any, dtype: torch.dtype, backend: Backend, bits: int | None = None, vocabulary_bits: int | None = None
) -> None:
    """Each matrix is dropped as soon as it is packed, so loading takes little more memory than serving."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = type(head) is nn.Linear and head.weight is embeddings.weight
    packed: dict[nn.Module, Linear] = {}
    for module, names in _matrices(model):
        if module is embeddings:
            table = packed[head] if tied else backend.linear(module.weight.to(dtype), bits=vocabulary_bits)
            kind = type(module)  # a subclass keeps its own forward, which scales what ours looks up
            module.__class__ = (
                _PackedEmbedding if kind is nn.Embedding else type(kind.__name__, (kind, _PackedEmbedding), {})
            )
            module.packed = table
        elif names == ["weight"]:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            bias = None if module.bias is None else module.bias.float()
            packed[module] = backend.linear(weight.to(dtype), bias, bits=vocabulary_bits if module is head else bits)
            module.forward = partial(_multiply, packed[module])
        else:
            up, down = (_pack_experts(module, name, dtype, backend, bits) for name in names)
            module.forward = partial(_mix_experts, module, up, down)
        for name in names:
            # Code may still ask for its shape and dtype. Code that reads it gets NaN, which the probe notices.
            shape = getattr(module, name).shape
            delattr(module, name)
            setattr(module, name, torch.tensor(torch.nan, device=backend.torch_device).expand(shape))
    for tensor in (*model.parameters(), *model.buffers()):
        # A copy, or it would keep the checkpoint's file mapped.
        kept = torch.float32 if tensor.is_floating_point() else tensor.dtype
        tensor.data = tensor.data.to(backend.torch_device, kept, copy=True)


def _matrices(model: Any) -> Iterator[tuple[Any, list[str]]]:
    """The modules to pack, each with the names of its matrices. The embeddings come after a head tied to them."""
    for name, module in list(model.named_modules()):
        if type(module) in (nn.Linear, Conv1D) and name.rpartition(".")[2] not in _ROUTERS:
            yield module, ["weight"]
        elif hasattr(module, "is_concatenated"):  # experts in transformers' standard form
            yield module, ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    if isinstance(embeddings := model.get_input_embeddings(), nn.Embedding):
        yield embeddings, ["weight"]


def _multiply(linear: Linear, x: torch.Tensor) -> torch.Tensor:
    result = linear(x.reshape(-1, x.shape[-1]).float().contiguous())
    return result.view(*x.shape[:-1], result.shape[1])


def _pack_experts(module: Any, name: str, dtype: torch.dtype, backend: Backend, bits: int | None) -> list[Linear]:
    weights = getattr(module, name).mT if module.is_transposed else getattr(module, name)
    biases = getattr(module, f"{name}_bias").float() if module.has_bias else [None] * len(weights)
    return [backend.linear(weight.to(dtype), bias, bits=bits) for weight, bias in zip(weights, biases, strict=True)]


def _mix_experts(
    module: Any,
    up: list[Linear],
    down: list[Linear],
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Sorts the (row, expert) pairs by expert, so that each expert's matrices are read once."""
    experts, order = top_k_index.flatten().sort(stable=True)
    used, counts = (values.tolist() for values in torch.unique_consecutive(experts.cpu(), return_counts=True))

    def through(linears: list[Linear], x: torch.Tensor) -> torch.Tensor:
        pieces = torch.split(x.float().contiguous(), counts)
        return torch.cat([linears[expert](piece) for expert, piece in zip(used, pieces, strict=True)])

    inner = through(up, hidden_states[order // top_k_index.shape[1]])
    outputs = through(down, module._apply_gate(inner) if module.has_gate else module.act_fn(inner))
    if module.has_post_expert_norm:
        outputs = module._apply_post_expert_norm(outputs, experts)
    return (outputs[order.argsort()].view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1)
