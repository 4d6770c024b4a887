"""How memory is divided among models."""

from hypothesis import given, settings
from hypothesis import strategies as st

from server.registry.planner import Need, divide


def test_models_that_fit_split_the_rest_and_pass_on_what_they_cannot_use():
    needs = {"large": Need(40, 500), "embedding": Need(5, 5), "small": Need(10, 15), "other": Need(20, 500)}
    assert divide(100, needs) == {"large": 50, "embedding": 5, "small": 15, "other": 30}
    assert divide(75, needs) == {"large": 40, "embedding": 5, "small": 10, "other": 20}


def test_models_that_take_turns_still_leave_room_and_one_that_is_too_large_gets_all():
    needs = {"a": Need(60, 500), "b": Need(60, 65), "embedding": Need(5, 5), "huge": Need(101, 200)}
    assert divide(100, needs) == {"a": 70, "b": 65, "embedding": 5, "huge": 100}


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 300), st.lists(st.tuples(st.integers(1, 100), st.integers(0, 100)), min_size=1, max_size=6))
def test_all_stay_loaded_whenever_they_can_and_each_can_always_be_loaded_alone(available, pairs):
    needs = {str(place): Need(least, least + more) for place, (least, more) in enumerate(pairs)}
    shares = divide(available, needs)
    assert all(min(available, need.least) <= shares[name] <= min(available, need.most) for name, need in needs.items())
    assert sum(shares.values()) <= available or sum(need.least for need in needs.values()) > available
