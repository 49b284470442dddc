"""`Logger` with TensorBoard and W&B, across resumes and sweeps."""

import sys
from importlib import import_module

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from padless.config import LoggerConfig, RunConfig
from padless.errors import UserError
from padless.logging.files import METRICS
from padless.logging.logger import Logger, RunInfo
from padless.parallel.ranks import Ranks
from tests.recipes.lab import lines


def logger(folder, settings, overrides=(), sweep=None, resume=None):
    folder.mkdir(exist_ok=True)
    cfg = RunConfig(logger=settings)
    cfg.checkpoint.resume = resume
    return Logger(cfg, RunInfo("sft", list(overrides), folder, sweep), Ranks())


def events(folder):
    """Read the event files without purging, so that a step that was written twice shows twice."""
    return EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()


def assert_same_as_metrics(folder):
    read, logged = events(folder), lines(folder)
    assert set(read.Tags()["scalars"]) == {name for line in logged for name in line} - {"step"} != set()
    for name in read.Tags()["scalars"]:
        expected = [(line["step"], pytest.approx(line[name])) for line in logged if name in line]
        assert [(event.step, event.value) for event in read.Scalars(name)] == expected


def test_a_resume_from_an_earlier_step_leaves_no_stale_tensorboard_events(tmp_path):
    with logger(tmp_path, LoggerConfig("tensorboard")) as first:
        first.open(None)
        for step in (1, 2, 3):
            first.write({"step": step, "train/loss": 1 / step} | ({"eval/loss": 0.5} if step == 3 else {}))
        assert_same_as_metrics(tmp_path)  # while it runs
    (theirs := tmp_path / "events.out.tfevents.1.other").touch()
    with logger(tmp_path, LoggerConfig("tensorboard"), resume="auto") as second:
        second.folder.rewind({METRICS: 1})
        second.open("id")
        second.write({"step": 2, "train/loss": 7.0})
    assert [line["train/loss"] for line in lines(tmp_path)] == [1, 7]
    assert_same_as_metrics(tmp_path)
    assert theirs.exists()


def test_tensorboard_does_not_render_overrides_as_markdown(tmp_path):
    with logger(tmp_path, LoggerConfig("tensorboard"), ["a='\n\n![x](y) <b>z</b>\r# w'"]) as run:
        run.open(None)
    (event,) = events(tmp_path).Tensors("run/text_summary")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert "![x](y)" in html
    assert html.count("<") == len(["<pre>", "<code>", "</code>", "</pre>"])


def test_a_dry_run_writes_tensorboard_events(lab, tmp_path):
    lab.run("sft", tmp_path / "run", "dry_run=true", "logger=tensorboard")
    assert_same_as_metrics(tmp_path / "run")


def test_other_loggers_need_no_tensorboard(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if "tensorboard" in name] + ["padless.logging.logger"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tensorboard", None)  # importing it now fails
    for name in ("logger", "tensorboard_logger"):  # which the import below would leave replaced
        monkeypatch.delattr(f"padless.logging.{name}")
    fresh = import_module("padless.logging.logger")
    with fresh.Logger(RunConfig(), RunInfo("sft", [], tmp_path, None), Ranks()) as run:
        run.open(None)
        run.write({"step": 1, "train/loss": 1.0})
    assert not list(tmp_path.glob("events*"))
    with pytest.raises(UserError, match=r"pip install 'padless\[tensorboard\]'"):
        LoggerConfig("tensorboard").check()


@pytest.mark.parametrize("key", [{"run_name": "a"}, {"group": "a"}, {"tags": ["a"]}, {"mode": "disabled"}])
def test_wandb_settings_are_refused_with_other_loggers(key):
    with pytest.raises(UserError, match="logger=wandb"):
        LoggerConfig("tensorboard", **key).check()


def test_named_runs_of_a_sweep_differ_and_keep_their_names_on_a_resume(tmp_path, monkeypatch):
    import wandb

    started = []
    monkeypatch.setattr(wandb, "init", lambda **given: started.append(given))

    def start(name, sweep=None, resume=None, run_id=None, **keys):
        settings, overrides = LoggerConfig("wandb", "offline", **keys), ["logger=wandb", f"seed={name}"]
        with logger(tmp_path / name, settings, overrides, sweep, resume) as run:
            run.open(run_id)
        return tuple(started[-1][key] for key in ("name", "group", "tags"))

    assert start("1") == ("sft seed=1", None, None)
    assert start("2", run_name="mine", group="ours", tags=["a"]) == ("mine", "ours", ["a"])
    assert start("3", tmp_path / "noon", run_name="mine") == ("mine seed=3", "sft noon", None)
    assert start("3", resume="auto", run_id="kept", run_name="mine") == ("mine seed=3", "sft noon", None)
    assert started[-1]["id"] == "kept"
