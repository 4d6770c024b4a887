"""The blocks of models with recurrent layers, in the shapes of the published ones."""

import pytest

from cache.budget import resolve_budget
from cache.layout import AttentionKind, RecurrentKind, lay_out
from engine.kernels.recurrence import Recurrence

KIB = 1024


def delta(value_heads):
    return Recurrence(True, 16, value_heads, 128, 128, 4, 128)


def mamba(groups, heads, state_size, head_size):
    return Recurrence(False, groups, heads, state_size, head_size, 4, heads * head_size // groups)


# The recurrent layers and their shape, and then attention's layers, KV heads and head size.
SHAPES = {
    "Qwen3.5 0.8B and 2B": (18, delta(16), 6, 2, 256),
    "Qwen3.5 4B and 9B": (24, delta(32), 8, 4, 256),
    "Qwen3.5 27B": (48, delta(48), 16, 4, 256),
    "Qwen3.5 35B": (30, delta(32), 10, 2, 256),
    "Qwen3.5 122B": (36, delta(64), 12, 2, 256),
    "Qwen3.5 397B": (45, delta(64), 15, 2, 256),
    "Qwen3-Next 80B": (36, delta(32), 12, 2, 256),
    "Nemotron-H 8B": (24, mamba(8, 128, 128, 64), 4, 8, 128),
    "Nemotron-H 56B": (54, mamba(8, 256, 256, 64), 10, 8, 128),
    "Nemotron Nano 9B v2": (27, mamba(8, 128, 128, 80), 4, 8, 128),
    "Nemotron 3 Nano": (23, mamba(8, 64, 128, 64), 6, 2, 128),
    "Nemotron 3 Super": (40, mamba(8, 128, 128, 64), 8, 2, 128),
    "Granite 4 H 350M": (28, mamba(1, 48, 128, 32), 4, 4, 64),
    "Granite 4 H Micro": (36, mamba(1, 64, 128, 64), 4, 8, 64),
    "Granite 4 H Tiny": (36, mamba(1, 48, 128, 64), 4, 4, 128),
    "Granite 4 H Small": (36, mamba(1, 128, 128, 64), 4, 8, 128),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_published_shape_has_two_groups_and_under_two_percent_of_padding(name):
    states, shape, attentions, heads, size = SHAPES[name]
    for head_bytes, drafts in (2 * size, 0), (2 * size, 8), (size + 4, 0), (size + 4, 8):  # 16 bits, and int8
        state, keys = RecurrentKind(shape.state_bytes(drafts), drafts), AttentionKind(2 * heads * head_bytes)
        layout = lay_out([state] * states + [keys] * attentions, context=262_144, step_tokens=512)
        assert len(layout.groups) == 2
        assert 64 * KIB <= layout.block_bytes == attentions * keys.layer_bytes <= 2048 * KIB
        for tokens in 32, 4096:
            content = states * state.layer_bytes + attentions * tokens * keys.token_bytes
            assert content <= layout.peak_blocks(tokens) * layout.block_bytes < 1.02 * content


def test_without_attention_a_block_is_one_layers_state_and_any_length_fits():
    layout = lay_out([RecurrentKind(6400, 0)] * 24, context=10**6, step_tokens=512)
    assert (len(layout.groups), layout.block_bytes, layout.least_blocks, layout.padding_share(32)) == (1, 6400, 24, 0)
    assert [layout.longest_sequence(blocks, 10**6) for blocks in (23, 24)] == [0, 10**6]


@pytest.mark.parametrize("setting", ["auto", "bytes"])
@pytest.mark.parametrize(("size", "blocks"), [(2348, None), (22_827, None), (22_828, 11)])
def test_a_budget_that_cannot_hold_one_state_and_one_block_of_keys_is_zero_blocks(setting, size, blocks):
    """Three states of 6,400 bytes reach into a tenth block of 2,048."""
    layout = lay_out([RecurrentKind(6400, 0)] * 3 + [AttentionKind(64)], context=1000, step_tokens=64)
    budget = resolve_budget("auto" if setting == "auto" else size, size, reserve_bytes=300, layout=layout)
    assert (layout.state_bytes, budget.minimum_bytes) == (20_480, 22_828)
    assert (budget.blocks, budget.zero_blocks) == (blocks, blocks is None)
