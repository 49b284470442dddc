"""`padless dashboard`: a W&B workspace that shows padding first, then throughput, then learning."""

import os
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from padless.errors import UserError
from padless.report.metrics import metric_title


def create_dashboard(entity: str | None, project: str) -> str:
    """Create a dashboard of padless's metrics in a Weights & Biases (W&B) project, and return its URL."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        if not wandb.login(prompt=False):
            raise UserError("A dashboard needs W&B online: run `wandb login`, and unset WANDB_MODE.")
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise UserError("Your W&B account has no default entity. Name one with --entity.")
        return build_workspace(entity, project).save().url
    except UserError:
        raise
    except Exception as error:  # the client, its transport and the workspace library share no base class
        raise UserError(f"W&B did not save a dashboard for the project {project}: {error}") from error


def build_workspace(entity: str, project: str) -> workspaces.Workspace:
    """Return the workspace's definition, without contacting W&B."""
    sections: dict[str, list[Any]] = {
        "Padding": [
            _line("padding/ratio", range_y=(0, 1)),
            _bars("Padding ratio by layout", "run/padding_ratio", by="padding.name"),
            _bars("Padding ratio by sampler", "run/padding_ratio", by="sampler.name"),
            _line("padding/global_ratio", range_y=(0, 1)),
            _line(
                "padding/computed_tokens", "padding/real_tokens", title="Positions computed, and real tokens"
            ),
            _line(
                *(f"padding/{name}_tokens" for name in ("distinct", "computed", "repeated")),
                title="Distinct tokens, positions computed, and positions with a second forward pass",
            ),
            _line(
                "padding/shared_tokens",
                "padding/skipped_tokens",
                title="Tokens saved by prefix sharing, or skipped for having no loss weight",
            ),
        ],
        "Throughput": [
            _line("perf/tokens_per_s"),
            _bars("Real tokens per second by layout", "run/tokens_per_s", by="padding.name"),
            _line("time/step"),
            _line(
                "time/waiting_for_generation",
                "time/waiting_for_training",
                title="Seconds that training and vLLM waited for each other",
            ),
            _line("perf/peak_memory_gib"),
            _line("padding/imbalance"),
        ],
        "Learning": [
            _line("train/loss"),
            _line("eval/loss"),
            _line("reward/mean"),
            _line("eval/reward"),
            _line("train/grad_norm", log_y=True),
            _line("train/lr"),
            _line("train/kl"),
        ],
        "Rollouts": [
            _line("rollout/length"),
            _line("rollout/staleness"),
            _line("rollout/entropy"),
            _line(
                "rollout/truncated",
                "rollout/equal_groups",
                title="Share of completions truncated, and of groups with equal rewards",
            ),
            _line("train/clip_fraction"),
            _line("rollout/logprob_gap"),
            panels.WeavePanelSummaryTable(table_name="samples"),
        ],
        "Episodes": [
            _line("rollout/turns", "eval/turns"),
            _line("reward/env"),
            _line("env/tool_calls", "eval/tool_calls"),
            _line("env/tool_errors", "eval/tool_errors"),
            _line("rollout/cut_off", "eval/cut_off", range_y=(0, 1)),
            _line("rollout/out_of_turns", "eval/out_of_turns", range_y=(0, 1)),
            _line("rollout/out_of_room", "eval/out_of_room", range_y=(0, 1)),
            _line("time/environment"),
        ],
        "Preference pairs": [
            _line("train/margin", "eval/margin", title="Reward margin of chosen over rejected"),
            _line("train/accuracy", "eval/accuracy", title="Accuracy"),
        ],
        "PPO critic": [
            _line("critic/loss", title="Value loss"),
            _line("critic/grad_norm", title="Gradient norm", log_y=True),
        ],
    }
    collapsed = ("Preference pairs", "PPO critic")
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="padless",
        sections=[
            workspaces.Section(name=name, panels=members, is_open=name not in collapsed)
            for name, members in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )


def _line(*metrics: str, title: str = "", **options: Any) -> panels.LinePlot:
    """Return a W&B line plot of the metrics. The title defaults to that of the first metric."""
    return panels.LinePlot(title=title or metric_title(metrics[0]), x="step", y=list(metrics), **options)


def _bars(title: str, summary: str, by: str) -> panels.BarPlot:
    return panels.BarPlot(title=title, metrics=[summary], groupby=panels.Config(by), groupby_aggfunc="mean")
