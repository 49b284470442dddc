"""The headline metric that a run is judged by."""

import math

import pytest

from padless.logging.headline import Headline, held_out_headline, lower_is_better, training_headline


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        (["eval/loss", "eval/desirable_reward", "eval/maths/reward"], "eval/loss"),
        (["eval/loss", "eval/margin", "eval/accuracy"], "eval/accuracy"),
        (["eval/loss", "eval/reward"], "eval/reward"),
    ],
)
def test_the_headline_metric_is_the_last_eval_value(keys, key):
    history = [{"step": step} | dict.fromkeys(keys, value) for step, value in enumerate([1, 3, 2])]
    assert held_out_headline([*history, {"step": 3, "train/loss": 9}]) == Headline(key, 2)


def test_under_checkpoint_best_the_headline_is_that_of_the_exported_model():
    history = [{"step": step, "eval/loss": x, "eval/f1": -x} for step, x in enumerate([1, 3, 2, 4])]
    assert held_out_headline(history, "eval/loss") == Headline("eval/loss", 2)
    assert held_out_headline(history, "eval/f1") == Headline("eval/f1", -2)
    assert held_out_headline(history[:1], "eval/f1") == Headline("eval/f1", -1)


def test_a_run_that_diverged_does_not_keep_an_earlier_headline():
    history = [{"step": 1, "eval/loss": 0.1}, {"step": 2, "eval/loss": math.nan}]
    assert math.isnan(held_out_headline(history).value)


def test_without_eval_data_the_headline_is_the_mean_of_the_last_tenth_of_steps():
    history = [{"step": step, "train/loss": 0, "reward/mean": step} for step in range(1, 21)]
    assert held_out_headline(history) is None
    assert training_headline(history) == Headline("reward/mean", 19.5)


def test_only_a_loss_is_best_when_lowest():
    keys = ["eval/loss", "eval/maths/loss", "eval/glossary/reward", "eval/accuracy"]
    assert list(map(lower_is_better, keys)) == [True, True, False, False]


def test_a_last_evaluation_without_scores_gives_no_headline():
    history = [{"step": 0, "eval/reward": 3.0}, {"step": 2, "eval/unscored": 1.0}]
    assert held_out_headline(history) is None is held_out_headline(history, "eval/reward")
