"""The metrics that runs log to W&B cover every panel of the dashboard."""

from padless.report.dashboard import build_workspace
from tests.recipes.forked import Forked
from tests.recipes.lab import finish, lines
from tests.report.wandb_file import offline_runs, panel_metrics

GAME = """
class Environment:
    def reset(self, **row):
        pass

    def step(self, reply):
        return "Again.", 1.0, False
"""


def test_without_an_api_key_runs_are_offline_and_log_every_panels_metric(
    lab, stand_in, tmp_path, monkeypatch
):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    logged = set()
    (tmp_path / "game.py").write_text(GAME)
    on_vllm = "engine=vllm", f"engine.url={stand_in.url}"
    for recipe, *settings in (["grpo", "env=text", "env.path=game.py"], ["dpo"], ["ppo", *on_vllm]):
        command = lab.command(recipe, tmp_path / recipe, "logger=wandb", *settings)
        assert "W&B offline (no API key)" in finish(Forked(command, tmp_path, HOME=str(tmp_path))).stdout
        (run,) = offline_runs(tmp_path / recipe)
        assert {name for line in lines(tmp_path / recipe) for name in line} <= set(run.logged)
        logged |= set(run.logged)
    panels = panel_metrics(build_workspace("entity", "project"))
    assert {name for names in panels.values() for name in names} <= logged
