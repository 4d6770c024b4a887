"""Reorders the rows of queries and keys whose RoPE turns neighbouring dimensions together.

The attention kernels turn a head's first half with its second. Putting each head's even rows before its odd ones, in
queries and keys alike, makes that the same rotation and changes no score.
"""

from collections.abc import Mapping

import torch

from engine.models.layers.attention import Attention
from engine.models.layers.kind import Matrix
from engine.models.spec import Layer, ModelSpec

_ROTATED = ("query", "key")


def is_paired(attention: Attention) -> bool:
    """Whether the family itself pairs neighbours, and so does in every container and every adapter."""
    return attention.rope is not None and attention.rope.paired


def halves_order(attention: Attention, roles: Mapping[str, int], interleaved: bool = False) -> torch.Tensor:
    """The stored row for each of ours, in a module that holds these roles with so many rows each.

    With `interleaved` the roles take turns, head by head, and they still do afterwards.
    """
    order = torch.arange(sum(roles.values()))
    turns = attention.heads if interleaved else 1
    places = torch.split(order.clone().view(turns, -1), [rows // turns for rows in roles.values()], dim=1)
    for role, rows in zip(roles, places, strict=True):
        if role in _ROTATED:
            heads = rows.reshape(-1, attention.head_size)
            order[heads] = heads[:, _head_order(attention)]
    return order


def paired_modules(spec: ModelSpec) -> dict[str, torch.Tensor]:
    """The order of rows for each module that is stored paired, by its name after the text model's prefix."""
    blocks: dict[str, Layer] = {f"{spec.stems.layers}.{index}.": layer for index, layer in enumerate(spec.layers)}
    if head := spec.head_in_use:
        blocks[head.block] = head
    orders = {}
    for at, layer in blocks.items():
        attention = layer.mixer
        if not isinstance(attention, Attention) or not (spec.permuted_rows or is_paired(attention)):
            continue
        qkv = attention.tensors(spec.hidden_size)["qkv"]
        assert isinstance(qkv, Matrix)
        for other_names in ({}, *spec.other_names):
            names = spec.names | other_names
            for module in {names[role] for role in _ROTATED if role in qkv.rows}:
                roles = {role: rows for role, rows in qkv.rows.items() if names[role] == module}
                orders[at + module] = halves_order(attention, roles, module in spec.interleaved)
        if attention.head_norms:
            orders[at + spec.names["query_norm"]] = orders[at + spec.names["key_norm"]] = _head_order(attention)
    return orders


def _head_order(attention: Attention) -> torch.Tensor:
    """The order within one head. llama.cpp's converter permutes layers without RoPE too, which an adapter notices."""
    rows = torch.arange(attention.head_size)
    dims = attention.rope.dims if attention.rope else attention.head_size
    return torch.cat([rows[:dims:2], rows[1:dims:2], rows[dims:]])
