"""`WandbLogger`, checked by reading the files of offline runs."""

import os

import pytest
import wandb

from padless.config import LoggerConfig
from padless.logging.wandb_logger import SAMPLES_PER_STEP, WandbLogger, summary_metrics
from tests.report.test_episodes import agent_episode, episode
from tests.report.wandb_file import offline_runs

CONFIG = {"padding": {"name": "global"}, "sampler": {"name": "bucketed"}}


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_") and "REPORTING" not in name]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    wandb.teardown()  # W&B reads the environment once a process


def start(folder, run_id="abc123", earlier=None, mode="auto"):
    folder.mkdir(exist_ok=True)
    return WandbLogger(
        LoggerConfig("wandb", mode), folder, run_id, "padding=global", "sweep", CONFIG, earlier
    )


def step(number, computed=100, pad=10):
    return {
        "step": number,
        "padding/computed_tokens": computed,
        "padding/pad_tokens": pad,
        "time/step": number,
    }


def test_a_run_holds_its_config_metrics_samples_and_summary(tmp_path):
    logger = start(tmp_path)
    messages = [{"role": "user", "content": "<b>Hi</b>"}]
    logger.log({"step": 0, "eval/reward": 0.25}, [])
    logger.log(step(1, 100, 90), [{"step": 1, "prompt": "Hi", "completion": "a", "reward": 1}] * 50)
    logger.log(
        step(2, 300, 10) | {"eval/reward": 0.125},
        [{"step": 2, "prompt": messages, "completion": "b", "reward": 0.5}],
    )
    logger.finish()

    (run,) = offline_runs(tmp_path)
    assert logger.status == f"W&B offline (WANDB_MODE): {run.folder}"
    assert (run.id, run.name, run.group, run.exit_code) == ("abc123", "padding=global", "sweep", 0)
    assert CONFIG.items() <= run.config.items()
    assert [row["padding/pad_tokens"] for row in run.history if "time/step" in row] == [90, 10]
    assert run.summary["run/padding_ratio"] == 0.25
    assert run.summary["run/best_eval_reward"] == 0.25
    *first, last = run.table("samples")
    assert len(first) == SAMPLES_PER_STEP
    assert last == {"step": 2, "prompt": "user: <b>Hi</b>", "completion": "b", "reward": 0.5}


def test_the_samples_table_holds_every_turn_of_an_episode(tmp_path):
    logger = start(tmp_path)
    logger.log(step(1), [episode(1, 0), agent_episode() | {"error": "Oops"}])
    logger.finish()
    row, agent = offline_runs(tmp_path)[0].table("samples")
    assert agent["error"] == "Oops" and row.pop("error") is None
    assert agent["messages"].count("Rules") == 1 and "│ user: Subtask" in agent["messages"]
    assert row.pop("messages").endswith('(call): add({"a": "é"})\ntool: got Hi')
    assert row == {
        "step": 1,
        "reward": 0.5,
        "turns": 1,
        "end": "out_of_turns",
        "tool_calls": 2,
        "tool_errors": 0,
    }


def test_each_job_of_a_sweep_is_one_run(tmp_path):
    for job in range(2):
        logger = start(tmp_path / str(job), run_id=f"job{job}")
        logger.log(step(1, pad=job), [])
        logger.finish(failed=job == 1)
    runs = offline_runs(tmp_path)
    assert [(run.id, run.exit_code, len(run.history)) for run in runs] == [("job0", 0, 1), ("job1", 1, 1)]


def test_a_resumed_run_counts_each_step_once(tmp_path):
    logger = start(tmp_path, earlier=[step(1), step(2)])
    for number in (2, 3):
        logger.log(step(number), [])
    logger.finish()
    (run,) = offline_runs(tmp_path)
    assert [row["step"] for row in run.history] == [2, 3]
    assert run.summary["run/computed_tokens"] == 300


def test_without_an_api_key_wandb_goes_offline_and_does_not_prompt(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    logger = start(tmp_path)
    logger.finish()
    assert logger.status == f"W&B offline (no API key): {offline_runs(tmp_path)[0].folder}"


def test_a_server_that_fails_at_the_start_means_offline(tmp_path, monkeypatch):
    real_init, resumes = wandb.init, []

    def init(**arguments):
        if arguments["mode"] == "online":
            resumes.append((arguments["id"], arguments["resume"]))
            raise wandb.errors.CommError("timed out")
        return real_init(**arguments)

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", init)
    logger = start(tmp_path, earlier=[])
    logger.finish()
    assert resumes == [("abc123", "allow")]
    assert logger.status.startswith("W&B offline (timed out): ")


@pytest.mark.parametrize(("variable", "mode"), [("disabled", "auto"), ("offline", "disabled")])
def test_disabled_writes_nothing(tmp_path, monkeypatch, variable, mode):
    monkeypatch.setenv("WANDB_MODE", variable)
    logger = start(tmp_path, mode=mode)
    logger.log(step(1), [])
    logger.finish()
    assert logger.status.startswith("W&B off (")
    assert not offline_runs(tmp_path)


def broken(*_, **__):
    raise OSError("disk full")


def test_a_wandb_start_failure_is_reported_and_not_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "init", broken)
    logger = start(tmp_path)
    logger.log(step(1), [])
    logger.finish()
    assert logger.status == "W&B off (disk full)"


def test_logging_failures_warn_only_once(tmp_path, monkeypatch, capsys):
    logger = start(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(wandb.Run, "log", broken)
        logger.log(step(1), [])
        logger.log(step(2), [])
    logger.log(step(3), [])
    logger.finish()
    assert capsys.readouterr().err.count("disk full") == 1
    assert [row["step"] for row in offline_runs(tmp_path)[0].history] == [3]


def test_the_best_reward_is_not_that_of_a_mostly_unscored_evaluation():
    history = [{"eval/reward": 1}, {"eval/reward": 2}, {"eval/reward": 9, "eval/unscored": 0.7}]
    assert summary_metrics(history) == {"run/best_eval_reward": 2}
