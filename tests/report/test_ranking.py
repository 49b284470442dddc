"""How a report ranks runs, and which charts it shows first."""

import math
import re
from pathlib import Path

import pytest

from padless.report.comparison import find_varied_settings, rank_runs, sort_runs, summarize_ranking
from padless.report.page import write_report
from padless.report.runs import LoggedRun
from padless.report.svg import run_styles
from tests.report.test_page import Page
from tests.report.test_sweep import write_run

HEALTH = ["train/kl", "rollout/entropy", "rollout/length", "rollout/truncated", "train/grad_norm"]


def run(overrides, curves, recipe="grpo", **fields):
    """Return a `LoggedRun`. `curves` has each metric's values, starting at step 0."""
    metrics = [
        {"step": step} | {key: values[step] for key, values in curves.items() if step < len(values)}
        for step in range(max(map(len, curves.values()), default=0))
    ]
    return LoggedRun(Path("run"), recipe, overrides.split(), "packed", {}, metrics, [], overrides, **fields)


def grpo(overrides, reward, padding=0.0):
    curves = {key: [0.1, reward] for key in ["eval/reward", "reward/mean", *HEALTH]}
    curves |= {
        "padding/ratio": [padding, padding / 2],
        "time/step": [1 + padding] * 2,
        "perf/tokens_per_s": [5 - padding, 6 - padding],
    }
    return run(overrides, curves)


def summary_text(*runs):
    ranking = rank_runs(list(runs), find_varied_settings(list(runs)))
    return ranking and " ".join([summarize_ranking(ranking, list(runs)), *ranking.caveats])


def test_a_learning_rate_sweeps_first_chart_plots_the_held_out_metric_against_the_learning_rate():
    rewards = {1e-5: 0.2, 1e-4: 0.8, 1e-3: 0.5}
    page = Page(*(grpo(f"optimizer.lr={lr}", reward) for lr, reward in rewards.items()))
    lead = ["Held-out reward by optimizer.lr", "eval/reward", "reward/mean"]
    assert page.charts == [*lead, *HEALTH, "perf/tokens_per_s"]
    assert page.constants == ["padding/ratio", "time/step"]
    assert "Best: optimizer.lr=0.0001. Held-out reward: 0.8000, from 0.1000 before training." in page.text
    assert re.findall(r'<tr data-run="(\d)" class="best"', page.html) == ["1"]

    chart = page.chart(lead[0])
    dots = [each.findall("circle")[-1] for each in chart.findall("g")]
    xs, ys = ([float(dot.get(name)[:-1]) for dot in dots] for name in ("cx", "cy"))
    assert xs[1] - xs[0] == pytest.approx(xs[2] - xs[1], abs=0.2)  # a log axis
    ticks = {text.text: float(text.get("y")[:-1]) for text in chart.findall("text[@class='y']")}
    assert ys == pytest.approx([ticks["0.2"], ticks["0.8"], (ticks["0.2"] + ticks["0.8"]) / 2], abs=0.2)


@pytest.mark.parametrize(
    ("first", "second", "lead"),
    [
        ("padding=global", "padding=packed", "Real tokens per second, by run"),
        ("sampler=shuffled seed=1", "sampler=bucketed seed=2", "Real tokens per second, by run"),
        (
            "microbatch.max_tokens=64",
            "microbatch.max_tokens=512",
            "Real tokens per second by microbatch.max_tokens",
        ),
        ("padding=global logger.name=a", "padding=packed logger.name=b", "Real tokens per second, by run"),
        ("padding=global loss=gspo", "padding=packed loss=dapo", "Held-out reward, by run"),
        ("seed=1", "seed=2", "Held-out reward, by run"),
    ],
)
def test_speed_charts_come_first_only_if_the_runs_differ_only_in_speed_settings(first, second, lead):
    page = Page(grpo(first, 0.3, padding=0.4), grpo(second, 0.6))
    assert page.charts[:2] == [lead, "padding/ratio" if "second" in lead else "eval/reward"]
    assert f"{'Fastest' if 'second' in lead else 'Best'}: {second}." in page.text


def test_a_constant_metric_is_never_charted_at_the_top_of_the_page():
    flat = {"eval/reward": [0, 0], "padding/ratio": [0, 0], "padding/computed_tokens": [5, 6]}
    page = Page(*(run(f"loss.beta={n}", flat | {"reward/mean": [0, n]}) for n in (1, 2)))
    assert page.charts[0] == "reward/mean" and "No difference. Held-out reward: 0.0000" in page.text
    page = Page(*(run(f"padding={name}", flat) for name in ("packed", "shared_prefix")))
    assert page.charts[0] == "padding/computed_tokens"


def test_every_metric_is_on_the_page_once():
    keys = [
        "eval/loss",
        "train/loss",
        "eval/code/loss",
        "eval/maths/loss",
        "mix/code/share",
        "train/mine",
        "x",
    ]
    page = Page(run("", {key: [0.5, 0.2] for key in keys} | {"train/lr": [3e-5] * 2, "y": [math.nan]}))
    assert sorted(page.charts) == sorted(keys) and page.charts[:4] == keys[:4]
    assert page.constants == ["train/lr", "y"] and "3e-5" in page.text and "not finite" in page.text
    assert "Held-out loss on maths" in page.text and "Share of code" in page.text


def test_a_distillation_report_charts_the_loss_first_even_if_a_reward_was_logged():
    curves = dict.fromkeys(["reward/mean", "train/loss", "eval/loss"], (2, 1))
    assert Page(run("", curves, "distill")).charts == ["eval/loss", "train/loss", "reward/mean"]


def test_runs_are_sorted_and_coloured_by_a_numeric_setting_and_dashed_by_a_second_setting():
    grid = [run(f"optimizer.lr={lr} loss={loss}", {}) for lr in (1e-3, 1e-5, 2e-4) for loss in ("b", "a")]
    runs = sort_runs(grid)
    assert [grid.index(each) for each in runs] == [2, 3, 4, 5, 0, 1]
    styles = run_styles(6, find_varied_settings(runs), [])
    reds = [int(style.colour[1:3], 16) for style in styles]
    assert reds[0::2] == reds[1::2] == sorted(set(reds))
    assert [style.dashes == "none" for style in styles] == [True, False] * 3


def test_a_run_that_did_not_override_a_swept_key_shows_the_value_from_its_config():
    runs = [run("lora.rank=64", {}), run("", {}, config={"lora": {"rank": 16}}), run("+lora.rank=4", {})]
    assert find_varied_settings(sort_runs(runs))[0].values == ["4", "16", "64"]


def test_thirty_runs_of_a_random_search_get_distinguishable_line_styles():
    runs = [run(f"optimizer.lr={n + 1}e-5 loss.beta={n * 7 % 30}", {}) for n in range(30)]
    assert len(set(run_styles(30, find_varied_settings(runs), []))) == 30


def test_runs_of_several_recipes_have_a_colour_each():
    runs = [run(f"lora.rank={4 + n // 5}", {}, recipe) for n, recipe in enumerate(["sft"] * 5 + ["dpo"])]
    assert len({style.colour for style in run_styles(6, find_varied_settings(runs), [])}) == 6


def test_runs_that_diverged_or_did_not_finish_are_not_ranked_best():
    diverged = run("lr=3", {"eval/loss": [3, 0.1, math.nan]})
    stopped = run("lr=2", {"eval/loss": [3, 0.5]}, status="stopped")
    finished = [run(f"lr={n}", {"eval/loss": [3, 2, 2 - n]}) for n in (0, 1)]
    assert summary_text(diverged, stopped, *finished, run("lr=4", {}, status="failed")) == (
        "Best: lr=1. Held-out loss: 1.0000, from 3.0000 before training. "
        "Runs that did not finish are not ranked."
    )
    assert summary_text(diverged, stopped).endswith("None of the ranked runs has finished.")
    assert "NaN or infinite in lr=3" in Page(diverged, stopped).text


def test_held_out_loss_breaks_a_tie_in_accuracy_only_if_the_loss_settings_are_equal():
    def runs(key):
        return [run(f"{key}={n}", {"eval/accuracy": [1], "eval/loss": [1 / n]}, "dpo") for n in (1, 2)]

    assert summary_text(*runs("optimizer.lr")).startswith(
        "Best: optimizer.lr=2. Held-out accuracy: 1.0000. Among runs"
    )
    assert summary_text(*runs("loss.beta")).startswith("No difference.")


def test_metrics_that_are_not_comparable_get_a_caveat():
    betas = [run(f"loss.beta={n}", {"eval/loss": [1, 1 / n]}, "kto") for n in (2, 3)]
    assert "differ in loss.beta, which can change what this metric measures" in summary_text(*betas)
    assert "differ" not in summary_text(grpo("loss.beta=1", 0.2), grpo("loss.beta=2", 0.3))
    assert "No run has a held-out metric" in summary_text(
        *(run(f"lr={n}", {"train/loss": [n]}) for n in (1, 2))
    )
    assert summary_text(betas[0], grpo("", 0.5)) is None
    assert Page(betas[0], grpo("", 0.5)).charts[:2] == ["eval/loss", "eval/reward"]


@pytest.mark.parametrize(
    "values", [(0, 1e-320), (1, 1e308), (-1e308, 1e308), (1e-9, 0, 1e-9, 5), (1, 1.00001)]
)
def test_any_finite_values_are_drawn_within_the_chart(values):
    page = Page(*(run(f"lr={n}", {"eval/loss": values[: 2 + n][:: 1 - 2 * n]}) for n in (0, 1)))
    places = re.findall(
        r'[,"](-?[\d.]+|nan|-?inf)[ %"]', "".join(re.findall("<polyline.*?stroke", page.html))
    )
    assert places and all(0 <= float(place) <= 105 for place in places)


def test_the_terminal_table_sorts_runs_by_the_swept_value_and_names_the_best(tmp_path, capsys):
    for job, (lr, loss) in enumerate({"0.001": 3, "1e-05": 2, "0.0001": 1}.items()):
        write_run(tmp_path / str(job), [f"optimizer.lr={lr}"], [{"step": 5, "eval/loss": loss}])
    write_report([tmp_path], tmp_path / "report.html")
    _, _, *rows, best, _ = capsys.readouterr().out.splitlines()
    assert [row.split()[:2] for row in rows] == [
        ["optimizer.lr=1e-05", "2.0000"],
        ["optimizer.lr=0.0001", "1.0000"],
        ["optimizer.lr=0.001", "3.0000"],
    ]
    assert best == "Best: optimizer.lr=0.0001. Held-out loss: 1.0000."
