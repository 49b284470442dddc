"""A sweep goes on after a failed job, writes its report, and is resumed by the command that it prints."""

import json

import pytest

from tests.recipes.lab import assert_identical, edited, follow

UNSAVED = ["train.max_steps=5", "checkpoint.every=null", "eval.every=0"]


def statuses(sweep):
    return [json.loads(path.read_text())["status"] for path in sorted(sweep.glob("*/run.json"))]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_sweep_continues_after_a_failed_job_and_one_command_resumes_it(ranks, lab, tmp_path):
    sweep, late = tmp_path / "sweep", tmp_path / "late.jsonl"
    paths = f"data.path={lab.rows},{late},{lab.rows}"
    result = lab.run("sft", sweep, "-m", paths, "checkpoint.every=0", ranks=ranks, fails=True)
    assert statuses(sweep) == ["finished", "failed", "finished"] and result.stderr.count("late.jsonl") == 1
    assert "failed" in (sweep / "report.html").read_text()
    if not ranks:
        late.write_text(lab.rows.read_text())
        before = (sweep / "0" / "metrics.jsonl").read_text()
        follow(result.stdout, tmp_path)
        assert statuses(sweep) == ["finished"] * 3 and (sweep / "0" / "metrics.jsonl").read_text() == before


def test_an_interrupted_sweep_has_a_report_and_resumes_every_job(lab, tmp_path):
    lab.run("sft", uninterrupted := tmp_path / "uninterrupted", *UNSAVED)
    stop = "        if step.number == 3 and cfg.seed == 0 and not cfg.checkpoint.resume:\n"
    stop += "            import os\n            os.kill(os.getpid(), 15)\n        batch = Batch"
    script, sweep = edited("sft", "        batch = Batch", stop, tmp_path), tmp_path / "sweep"
    result = lab.run("sft", sweep, "-m", "seed=1,0,2", *UNSAVED, script=script, fails=True)
    assert statuses(sweep) == ["finished", "stopped"] and (sweep / "report.html").exists()
    follow(result.stdout, tmp_path)
    assert statuses(sweep) == ["finished"] * 3
    assert_identical(sweep / "1", uninterrupted)
