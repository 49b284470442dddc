"""The learning-rate schedules."""

import pytest

from padless.config import SchedulerConfig
from padless.optim import lr_multiplier


@pytest.mark.parametrize(
    ("name", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_the_learning_rate_warms_up_and_is_never_zero_at_a_training_step(name, expected):
    cfg = SchedulerConfig(name, warmup_steps=2, final_fraction=0.0)
    assert [lr_multiplier(cfg, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *expected], abs=1e-6
    )
