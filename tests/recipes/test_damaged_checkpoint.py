"""A resume detects a damaged checkpoint before it overwrites anything."""

import shutil

import torch

from tests.recipes.lab import read_metrics, weights


def contents(folder):
    """Return every file's bytes, except those of `run.json`, which records that the resume failed."""
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "run.json"
    }


def test_one_damaged_shard_stops_all_ranks_and_the_earlier_checkpoint_still_resumes(lab, tmp_path):
    run, settings = tmp_path / "run", ["checkpoint.every=2", "checkpoint.best=eval/loss"]
    lab.run("sft", run, *settings, ranks=2)
    uninterrupted, model = read_metrics(run), weights(run / "model")
    with (run / "checkpoints/step_000003/tensors/__1_0.distcp").open("r+b") as shard:
        shard.seek(20_000)
        shard.write(bytes(4096))
    before, resume = contents(run), [*settings, f"checkpoint.resume={run}"]

    errors = lab.run("sft", run, *resume, ranks=2, fails=True).stderr
    assert errors.count("step_000003 is damaged: tensors/__1_0.distcp does not match its checksum") == 1
    assert f"checkpoint.branch={run}/checkpoints/step_000002\n" in errors and "Traceback" not in errors
    assert contents(run) == before

    lab.run("sft", tmp_path / "branch", *settings, errors.splitlines()[-1])
    torch.testing.assert_close(weights(tmp_path / "branch/model"), model, atol=2e-5, rtol=0)

    shutil.rmtree(run / "checkpoints/step_000003")
    (run / "run.json").write_text('{"format": 1, "rec')
    assert "run.json is damaged" in lab.run("sft", run, *resume, ranks=2).stderr
    assert read_metrics(run) == uninterrupted
    assert all(tensor.equal(model[name]) for name, tensor in weights(run / "model").items())
