"""The W&B workspace."""

import pytest
import wandb
from wandb_workspaces.workspaces import Workspace

from padless.errors import UserError
from padless.logging.wandb_logger import summary_metrics
from padless.report.dashboard import build_workspace, create_dashboard
from tests.report.wandb_file import panel_metrics


def test_the_dashboard_opens_with_the_padding_ratio_plotted_by_step_layout_and_sampler():
    workspace = build_workspace("team", "padless")
    assert [section.name for section in workspace.sections[:3]] == ["Padding", "Throughput", "Learning"]
    by_step, *bars = (panel._to_model().config for panel in workspace.sections[0].panels[:3])
    assert (by_step.x_axis, by_step.metrics) == ("step", ["padding/ratio"])
    assert [bar.group_by for bar in bars] == ["padding.value.name", "sampler.value.name"]
    assert "padding/ratio" in workspace._to_model().spec.model_dump_json()


def test_every_summary_metric_that_a_dashboard_panel_shows_is_written_by_a_run():
    workspace = build_workspace("team", "padless")
    metrics = panel_metrics(workspace)
    assert len(metrics) == sum(len(section.panels) for section in workspace.sections)
    shown = {key for keys in metrics.values() for key in keys if key.startswith("run/")}
    written = summary_metrics(
        [{"padding/computed_tokens": 4, "padding/pad_tokens": 1, "perf/tokens_per_s": 9}]
    )
    assert shown and shown <= set(written)


def test_a_missing_api_key_gives_a_short_error(monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda prompt: False)
    with pytest.raises(UserError, match="wandb login"):
        create_dashboard(None, "padless")


def test_saving_the_dashboard_returns_its_url_or_a_short_error(monkeypatch):
    def save(workspace):
        if workspace.project != "padless":
            raise wandb.errors.CommError("no such project")
        return workspace

    monkeypatch.setattr(wandb, "login", lambda prompt: True)
    monkeypatch.setattr(Workspace, "save", save)
    monkeypatch.setattr(Workspace, "url", property(lambda self: f"{self.entity}/{self.project}"))
    assert create_dashboard("team", "padless") == "team/padless"
    with pytest.raises(UserError, match="no such project"):
        create_dashboard("team", "other")
