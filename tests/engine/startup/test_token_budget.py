import pytest

from config.settings import Settings
from engine.kernels.gpu import Gpu
from engine.models.reading import read_spec
from engine.startup.token_budget import step_tokens
from tests.engine.harness import random_model
from tests.engine.startup.specs import plan_memory

GIB = 2**30


def card(total_bytes):
    return Gpu("a card", multiprocessors=80, free_bytes=4 * GIB, total_bytes=total_bytes)


@pytest.mark.parametrize(("gib", "below", "from_there"), [(10, 512, 1024), (20, 1024, 2048), (60, 2048, 4096)])
def test_the_default_follows_the_cards_whole_memory(gib, below, from_there):
    assert [step_tokens(Settings(), card(gib * GIB + more)) for more in (-1, 0)] == [below, from_there]


def test_the_cpu_keeps_512_and_a_value_that_is_set_holds_anywhere():
    assert step_tokens(Settings(), None) == 512
    assert step_tokens(Settings(max_num_batched_tokens=512), card(80 * GIB)) == 512


def test_the_plan_is_made_for_the_budget_that_it_states(tmp_path):
    random_model(tmp_path, num_hidden_layers=1)
    spec, gpu = read_spec(tmp_path), card(24 * GIB)
    derived, same, smaller = (
        plan_memory(Settings(max_num_batched_tokens=tokens), spec, 80, gpu.free_bytes, gpu=gpu)
        for tokens in (None, 2048, 512)
    )
    assert derived == same and derived.step_tokens == 2048 and derived.parts_bytes > smaller.parts_bytes
