"""The progress line, the evaluation results and the closing table."""

import io
import re

import pytest
from rich.console import Console

from padless.logging.console import RunConsole, format_progress

TIMING = {"step": 1, "padding/ratio": 0.025, "time/step": 1.23}
EPISODES = TIMING | {
    "reward/mean": 0.5,
    "train/loss": 9.0,
    "train/kl": 0.00312,
    "rollout/length": 17.25,
    "rollout/turns": 2.5,
    "rollout/truncated": 0.1,
    "rollout/equal_groups": 0.25,
    "rollout/unscored": 0.0,
    "rollout/dropped": 0.5,
    "env/tool_calls": 8,
    "env/tool_errors": 2,
}


@pytest.mark.parametrize(
    ("metrics", "text"),
    [
        (TIMING | {"train/loss": 2.0}, "loss 2.000"),
        (TIMING | {"train/loss": 0.5, "train/accuracy": 0.75}, "loss 0.500  accuracy 75%"),
        (
            EPISODES,
            "reward 0.500  KL 0.0031  length 17.2 tokens  turns 2.5  truncated 10%  "
            "groups with equal rewards 25%  tool errors 25%  prompts too long 50%",
        ),
    ],
)
def test_the_progress_line_shows_the_metrics_that_apply(metrics, text):
    assert format_progress(metrics) == f"{text}  pad tokens 2.5%  1.2 s/step"


def test_a_narrow_terminal_wraps_the_progress_line_and_loses_nothing():
    run_console, narrow = RunConsole(True, lambda: None), Console(file=io.StringIO(), width=80)
    run_console.start(0, 30)
    run_console.show_step(EPISODES)
    narrow.print(run_console._bar.get_renderable())
    run_console.stop()
    shown = narrow.file.getvalue()
    assert "1/30" in shown and " ".join(format_progress(EPISODES).split()) in re.sub(r"\s+", " ", shown)


def test_only_the_main_evaluation_results_are_printed(capsys):
    shown = {"eval/reward": 1, "eval/hard/pass@4": 1, "eval/dropped": 1}
    hidden = {"eval/length": 1, "eval/unscored": 0, "eval/reward_f1": 1, "eval/reward_mine/accuracy": 1}
    RunConsole(True, lambda: None).show_step({"step": 0} | shown | hidden)
    assert re.findall(r"eval/\S+", capsys.readouterr().out) == list(shown)


def test_the_closing_table_labels_its_example_and_its_token_counts(capsys):
    history = [
        {"padding/computed_tokens": 500, "padding/global_tokens": 1500, "padding/real_tokens": 600}
    ] * 2
    RunConsole(True, lambda: None).print_closing_table(history, "no idea", ("Which city?", "Oslo"), {})
    shown = re.sub(r"\s+", " ", capsys.readouterr().out)
    assert "reply before training 'no idea' reply after training 'Oslo'" in shown
    assert "1,000, for sequences of 1,200 tokens" in shown and "would have computed 3,000 (3.0x)" in shown
