"""A run says how to resume when its disk is full, and a resume removes a killed run's partial files."""

import json

import pytest

from tests.recipes.lab import assert_identical, edited, follow

SETTINGS = ["train.max_steps=4", "checkpoint.every=2", "eval.every=0"]
# No file may pass the log's present size, as run.json and a checkpoint do. stderr is a file here too.
NO_ROOM = (
    "log.write_text(log.read_text().replace('{', '{' + ' ' * 2000, 1)); "
    "resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 9,) * 2)"
)
ONLY_THE_LOG = "log.rename(log.with_name('kept')); log.symlink_to('/dev/full')"


@pytest.fixture(scope="module")
def uninterrupted(lab, tmp_path_factory):
    lab.run("sft", run := tmp_path_factory.mktemp("uninterrupted") / "run", *SETTINGS)
    return run


@pytest.mark.parametrize("fault", [NO_ROOM, ONLY_THE_LOG], ids=["no room", "only the log"])
def test_a_full_disk_is_named_and_the_printed_command_resumes(fault, lab, uninterrupted, tmp_path):
    filling = (
        "        if step.number == 3 and not cfg.checkpoint.resume:\n"
        f"            import resource; log = run.logger.info.folder / 'metrics.jsonl'; {fault}\n"
    )
    script, run = edited("sft", "\n\nif __name__", f"{filling}\n\nif __name__", tmp_path), tmp_path / "run"
    errors = lab.run("sft", run, *SETTINGS, script=script, process=True, fails=True).stderr
    assert f"Error: Cannot write {run / 'metrics.jsonl'}: " in errors
    assert json.loads((run / "run.json").read_text())["status"] == "failed"
    if fault == ONLY_THE_LOG:
        (run / "kept").replace(run / "metrics.jsonl")
    assert "Warning" not in follow(errors, tmp_path).stderr
    assert_identical(run, uninterrupted)


KILLED_IN_EXPORT = """\
    import os, pathlib, tempfile
    tempfile.tempdir, rename = "tmp", pathlib.Path.rename
    if not cfg.checkpoint.resume:
        pathlib.Path.rename = lambda old, new: os._exit(9) if new.name == "model" else rename(old, new)
"""


def test_a_resume_removes_the_partial_folder_of_a_killed_export(lab, uninterrupted, tmp_path):
    loop, run = "    for step in run.steps():", tmp_path / "run"
    script = edited("sft", loop, KILLED_IN_EXPORT + loop, tmp_path)
    (tmp_path / "tmp").mkdir()
    lab.run("sft", run, *SETTINGS, script=script, process=True, fails=True)
    assert (run / ".model.partial").exists() and not any((tmp_path / "tmp").iterdir())
    lab.run("sft", run, *SETTINGS, f"checkpoint.resume={run}", script=script, process=True)
    assert not list(run.glob(".*"))
    assert_identical(run, uninterrupted)
