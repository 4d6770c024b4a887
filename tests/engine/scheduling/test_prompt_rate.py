import pytest

from engine.scheduling.pacing import PromptRate


@pytest.mark.parametrize("seconds", [0.1, 1.5, 12.0])
def test_the_rate_of_a_long_prompt_is_right_after_each_step_however_long_one_takes(seconds):
    rate = PromptRate()
    for step in range(40):
        rate.observe(step * seconds, now := (step + 1) * seconds, round(200 * seconds))
        assert now < 2 or rate.at(now) == pytest.approx(200)
    assert rate.at(now + 2.1) == 0
