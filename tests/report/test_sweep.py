"""Finding runs, and the table that `padless report` prints."""

import json
import re

import pytest

from padless.errors import UserError
from padless.report.page import write_report
from padless.report.runs import find_runs


def write_run(folder, overrides=(), metrics=(), tail="", **metadata):
    folder.mkdir(parents=True)
    metadata = {
        "format": 1,
        "recipe": "sft",
        "overrides": overrides,
        "config": {},
        "layout": "packed",
    } | metadata
    (folder / "run.json").write_text(json.dumps(metadata))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics) + tail)


def padding(step, computed, pad):
    return {"step": step, "padding/computed_tokens": computed, "padding/pad_tokens": pad}


def printed(folder, capsys):
    write_report([folder], folder / "report.html")
    heading, _, *rows, last = capsys.readouterr().out.splitlines()
    assert last == f"Report: {folder / 'report.html'}"
    return [re.split(r"\s{2,}", line.strip()) for line in (heading, *rows)]


def test_the_table_shows_the_varied_overrides_and_whole_run_metrics(tmp_path, capsys):
    metrics = [
        {"step": 0, "eval/loss": 3.0},
        padding(1, 1000, 900) | {"time/step": 9.0, "perf/peak_memory_gib": 2.5},
        padding(2, 2000, 100) | {"time/step": 1.0, "perf/peak_memory_gib": 2.0, "eval/loss": 1.5},
        padding(3, 1000, 0) | {"time/step": 2.0, "train/loss": 7.0},
    ]
    for line in metrics[1:]:
        line["padding/real_tokens"] = line["padding/computed_tokens"] - line["padding/pad_tokens"]
    write_run(tmp_path / "2", ["seed=1", "padding=auto"], metrics, tail='{"step": 4, "padding/comp')
    write_run(tmp_path / "10", ["seed=1", "padding=global"])
    assert printed(tmp_path, capsys) == [
        ["run", "steps", "padding", "positions", "s/step", "tokens/s", "peak GiB", "eval loss"],
        ["padding=auto (packed)", "3", "25.0%", "4,000", "2.000", "967", "2.50", "1.5000"],
        ["padding=global", *"-------"],
        ["Fastest: padding=auto. Real tokens per second: 967."],
    ]


@pytest.mark.parametrize(
    ("metrics", "headings"),
    [
        ({}, []),
        ({"train/loss": 1.0}, ["train loss"]),
        ({"train/loss": 1.0, "eval/loss": float("nan")}, ["eval loss"]),
        ({"eval/loss": 1.0, "eval/accuracy": 0.5}, ["eval accuracy", "eval loss"]),
        ({"eval/loss": 1.0, "reward/mean": 0.5}, ["eval loss"]),
        ({"train/loss": 0.0, "reward/mean": 0.5}, ["train reward"]),
        ({"train/loss": 0.0, "reward/mean": 0.5, "eval/reward": 0.6}, ["eval reward"]),
    ],
)
def test_the_tables_first_column_is_the_runs_main_metric(tmp_path, capsys, metrics, headings):
    write_run(tmp_path / "run", metrics=[padding(1, 10, 0) | metrics])
    assert printed(tmp_path, capsys)[0] == ["run", *headings, "steps", "padding", "positions"]


def test_markup_in_an_override_is_printed_as_text(tmp_path, capsys):
    write_run(tmp_path / "0", ["data.system_prompt=[/red]:smile:\x1b[2J"])
    write_run(tmp_path / "1")
    assert printed(tmp_path, capsys)[1] == [r"data.system_prompt=[/red]:smile:\x1b[2J"]


def test_each_run_is_found_once_and_has_its_own_label(tmp_path):
    write_run(tmp_path / "a/0", ["seed=1", "hydra.run.dir=a"])
    write_run(tmp_path / "a/0/checkpoints/step_1")
    write_run(tmp_path / "b/0", ["seed=1"])
    write_run(tmp_path / "b/1", ["seed=2"], recipe="dpo")
    runs = find_runs([tmp_path, tmp_path / "b"])
    assert [run.label for run in runs] == ["sft seed=1 a/0/", "sft seed=1 b/0/", "dpo seed=2"]


def test_a_run_that_was_killed_as_it_started_is_listed(tmp_path, capsys):
    (tmp_path / "run.json").write_text('{"form')
    heading, row, (note,) = printed(tmp_path, capsys)
    assert (heading, row) == (["run"], [f"{tmp_path.name}/"])
    assert "run.json is damaged (Unterminated string" in note


def test_a_corrupt_line_in_the_metrics_log_is_reported_and_the_other_lines_are_used(tmp_path, capsys):
    write_run(tmp_path / "0", metrics=[padding(1, 10, 0)], tail=f"\0\0\n{json.dumps(padding(3, 20, 0))}\n")
    assert printed(tmp_path, capsys)[1:] == [
        ["0/", "3", "0.0%", "30"],
        ["0/: metrics.jsonl: line 2 is damaged, and is skipped"],
    ]


def test_runs_that_did_not_finish_are_marked_in_the_table(tmp_path, capsys):
    for job, status in enumerate(["finished", "stopped", "running"]):
        write_run(tmp_path / str(job), [f"seed={job}"], [{"step": 2}], status=status, error="an earlier one")
    (tmp_path / "3").mkdir()
    error = "No <script>[/red]\x1b[2J\n  row" + "s" * 999
    metadata = {"format": 1, "recipe": "sft", "overrides": ["seed=3"], "status": "failed", "error": error}
    (tmp_path / "3/run.json").write_text(json.dumps(metadata))
    *table, (note,) = printed(tmp_path, capsys)
    assert table == [
        ["run", "status", "steps"],
        ["seed=0", "-", "2"],
        ["seed=1", "stopped", "2"],
        ["seed=2", "unfinished", "2"],
        ["seed=3", "failed", "-"],
    ]
    assert note.startswith(r"seed=3: No <script>[/red]\x1b[2J rows") and len(note) < 400
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'class="status">(\w+)', page) == ["stopped", "unfinished", "failed"]
    assert "No &lt;script&gt;" in page and "s" * 999 in page and "an earlier one" not in page


def test_bad_folders_an_unwritable_page_and_a_newer_run_format_give_short_errors(tmp_path):
    page = tmp_path / "report.html"
    with pytest.raises(UserError, match="No runs"):
        write_report([tmp_path], page)
    with pytest.raises(UserError, match="not a folder"):
        write_report([tmp_path / "absent"], page)
    write_run(tmp_path / "0")
    with pytest.raises(UserError, match="Cannot write"):
        write_report([tmp_path], tmp_path)
    write_run(tmp_path / "1", format=2)
    with pytest.raises(UserError, match="format"):
        write_report([tmp_path], page)


def test_the_compute_overhead_column_ignores_steps_that_did_not_log_distinct_tokens(tmp_path, capsys):
    counted = {"padding/distinct_tokens": 1000, "padding/repeated_tokens": 600}
    write_run(tmp_path / "resumed", metrics=[padding(1, 5000, 0), padding(2, 1100, 0) | counted])
    assert dict(zip(*printed(tmp_path, capsys)))["work ratio"] == "1.30"
