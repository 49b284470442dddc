"""Sweeps whose jobs a launcher plugin runs in other processes, and what each job returns."""

import ast
import os
import shlex
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from padless.errors import UserError
from padless.launch import plugins
from padless.launch.sweep import SweepState
from padless.parallel.ranks import Stopped
from padless.run.invocation import Invocation
from tests.recipes.forked import Forked
from tests.recipes.lab import ROOT, assert_identical, finish, lines, start

# A Hydra callback that prints what each job returns, which is what a sweeper would optimise.
CALLBACK = """
from hydra.experimental.callback import Callback

class PrintResult(Callback):
    def on_job_end(self, config, job_return, **_):
        with open("returned", "a") as file:
            print(config.hydra.job.num, job_return.return_value, file=file)
"""
JOBLIB = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")


def pop_returned(folder):
    lines = sorted((folder / "returned").read_text().splitlines())
    (folder / "returned").unlink()
    return [ast.literal_eval(line.split()[1]) for line in lines]


def test_joblib_gives_the_basic_launchers_results_continues_after_a_failure_and_resumes(lab, tmp_path):
    (tmp_path / "callbacks.py").write_text(CALLBACK)
    script = shutil.copy(ROOT / "recipes/dpo.py", tmp_path)
    sweep, late = tmp_path / "sweep", tmp_path / "late.jsonl"
    settings = [f"data.path={late},{lab.rows}", "checkpoint.best=eval/loss", "eval.every=1"]
    settings.append("+hydra.callbacks.print._target_=callbacks.PrintResult")
    result = finish(start(lab.command("dpo", sweep, "-m", *JOBLIB, *settings, script=script), tmp_path), True)
    lowest = min(line["eval/loss"] for line in lines(sweep / "1")[1:])
    assert pop_returned(tmp_path) == [None, lowest] and "#0 Error: There is no file" in result.stderr
    assert "failed" in (sweep / "report.html").read_text() and not list(sweep.glob(".jobs*"))

    late.write_text(lab.rows.read_text())
    before = (sweep / "1/metrics.jsonl").read_text()
    command = [word for word in shlex.split(result.stdout.splitlines()[-1]) if word not in JOBLIB]
    finish(Forked(command, tmp_path))
    assert pop_returned(tmp_path) == [lowest, lowest]
    assert (sweep / "1/metrics.jsonl").read_text() == before
    assert_identical(sweep / "1", sweep / "0")  # the latter by the basic launcher


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs `work` as a plugin's process would, and returns its metric and its recorded status."""
    monkeypatch.setattr(plugins, "prepare_process", lambda: None)
    dispatch = plugins.Dispatch(SweepState(tmp_path / "jobs", is_local=False))
    launch = Invocation("sft", ["seed=1"], tmp_path / "0", tmp_path, Path("sft.py"), 1)
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
    before = {number: signal.getsignal(number) for number in numbers}

    def run(work):
        raw = OmegaConf.create({"checkpoint": {"resume": None}})
        metric = plugins.run_dispatched(dispatch, 0, raw, launch, work)
        return metric, *(state for _, state in dispatch.state.read_jobs())

    yield run
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("has_time_left", [True, False])
def test_a_preempted_job_saves_before_it_is_requeued_and_then_resumes(job, has_time_left):
    events = []

    def requeue(*_):
        events.append("requeued")
        raise SystemExit(144) if has_time_left else RuntimeError("timed-out too many times")

    def preempted(raw, launch, ranks):
        os.kill(os.getpid(), signal.SIGUSR2)
        events.append("saved" if ranks.wants_to_stop() else "not told")
        raise Stopped

    def resumed(raw, launch, ranks):
        assert raw.checkpoint.resume == "auto" and launch.overrides == ["seed=1", "checkpoint.resume=auto"]
        return 0.5

    signal.signal(signal.SIGUSR2, requeue)
    with pytest.raises(SystemExit, match="144") if has_time_left else nullcontext():
        assert job(preempted) == (None, "stopped")
    assert events == ["saved", "requeued"]
    assert job(resumed) == (0.5, "finished")


def build_dispatch(kind, tmp_path, **launcher):
    launcher = OmegaConf.create({"_target_": f"plugin.{kind}", **launcher})
    return plugins.Dispatch.from_config(
        SimpleNamespace(launcher=launcher, sweep=SimpleNamespace(dir=tmp_path))
    )


def test_no_two_jobs_take_one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("padless.parallel.device.wants_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(plugins, "prepare_process", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with pytest.raises(UserError, match="n_jobs=2"):
        build_dispatch("JoblibLauncher", tmp_path, n_jobs=3)
    dispatch, locks, taken = build_dispatch("LocalLauncher", tmp_path), [], []
    for _ in range(2):
        locks.append(plugins._claim_hardware.__wrapped__(dispatch))
        taken.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert taken == ["5", "3"]


def test_a_job_of_several_processes_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="tasks_per_node must be 1"):
        build_dispatch("SlurmLauncher", tmp_path, tasks_per_node=8)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UserError, match="every rank would start all the jobs"):
        build_dispatch("JoblibLauncher", tmp_path, n_jobs=2)
    assert build_dispatch("BasicLauncher", tmp_path) is None
