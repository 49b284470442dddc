"""A W&B workspace that shows padding first, then throughput, then learning."""

import os
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from padless.errors import UserError


def create_dashboard(entity: str | None, project: str) -> str:
    """Save the workspace as a new view of the project, and return its URL."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        if not wandb.login(prompt=False):
            raise UserError("A dashboard needs W&B online: run `wandb login`, and unset WANDB_MODE.")
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise UserError("Your W&B account has no default entity. Name one.")
        return build_workspace(entity, project).save().url
    except UserError:
        raise
    except Exception as error:  # the client, its transport and the workspace library share no base class
        raise UserError(f"W&B did not save a dashboard for the project {project}: {error}") from error


def build_workspace(entity: str, project: str) -> workspaces.Workspace:
    sections: dict[str, list[Any]] = {
        "Padding": [
            _line("Padding ratio", "padding/ratio", range_y=(0, 1)),
            _bars("Padding ratio by layout", "run/padding_ratio", by="padding.name"),
            _bars("Padding ratio by sampler", "run/padding_ratio", by="sampler.name"),
            _line("Padding ratio under padding=global", "padding/global_ratio", range_y=(0, 1)),
            _line("Positions computed, and real tokens", "padding/computed_tokens", "padding/real_tokens"),
            _line(
                "Distinct tokens, positions computed, and those that ran forward twice",
                *(f"padding/{name}_tokens" for name in ("distinct", "computed", "repeated")),
            ),
            _line("Real tokens not computed", "padding/shared_tokens", "padding/skipped_tokens"),
        ],
        "Throughput": [
            _line("Real tokens a second", "perf/tokens_per_s"),
            _bars("Real tokens a second by layout", "run/tokens_per_s", by="padding.name"),
            _line("Seconds a step", "time/step"),
            _line("Seconds waiting, with vLLM", "time/waiting_for_generation", "time/waiting_for_training"),
            _line("Peak memory (GiB)", "perf/peak_memory_gib"),
            _line("Busiest rank over the mean", "padding/imbalance"),
        ],
        "Learning": [
            _line("Loss", "train/loss"),
            _line("Held-out loss", "eval/loss"),
            _line("Reward", "reward/mean"),
            _line("Held-out reward", "eval/reward"),
            _line("Gradient norm", "train/grad_norm", log_y=True),
            _line("Learning rate", "train/lr"),
            _line("KL to the starting model", "train/kl"),
        ],
        "Rollouts": [
            _line("Completion length", "rollout/length"),
            _line("Staleness, in steps", "rollout/staleness"),
            _line("Entropy", "rollout/entropy"),
            _line("Cut off, and groups with equal rewards", "rollout/truncated", "rollout/equal_groups"),
            _line("Clip fraction", "train/clip_fraction"),
            _line("Log-prob gap between sampler and trainer", "rollout/logprob_gap"),
            panels.WeavePanelSummaryTable(table_name="samples"),
        ],
        "Episodes": [
            _line("Turns", "rollout/turns", "eval/turns"),
            _line("Reward from the environment", "reward/env"),
            _line("Tool calls", "env/tool_calls", "eval/tool_calls"),
            _line("Tool errors", "env/tool_errors", "eval/tool_errors"),
            _line("Cut off", "rollout/cut_off", "eval/cut_off", range_y=(0, 1)),
            _line("Out of turns", "rollout/out_of_turns", "eval/out_of_turns", range_y=(0, 1)),
            _line("Out of room", "rollout/out_of_room", "eval/out_of_room", range_y=(0, 1)),
            _line("Seconds in the environment", "time/environment"),
        ],
        "Pairs": [
            _line("Margin", "train/margin", "eval/margin"),
            _line("Accuracy", "train/accuracy", "eval/accuracy"),
        ],
        "PPO critic": [_line("Loss", "critic/loss"), _line("Gradient norm", "critic/grad_norm", log_y=True)],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="padless",
        sections=[
            workspaces.Section(name=name, panels=members, is_open=name not in ("Pairs", "PPO critic"))
            for name, members in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )


def panel_metrics(workspace: workspaces.Workspace) -> dict[str, list[str]]:
    """The history or summary keys that each panel reads, by "section/title". W&B checks none of them."""
    metrics = {}
    for section in workspace.sections:
        for panel in section.panels:
            if isinstance(panel, panels.WeavePanelSummaryTable):
                metrics[f"{section.name}/{panel.table_name}"] = [panel.table_name]
            elif isinstance(panel, panels.LinePlot | panels.BarPlot):
                keys = panel.y if isinstance(panel, panels.LinePlot) else panel.metrics
                metrics[f"{section.name}/{panel.title}"] = [str(key) for key in keys]
    return metrics


def _line(title: str, *metrics: str, **options: Any) -> panels.LinePlot:
    return panels.LinePlot(title=title, x="step", y=list(metrics), **options)


def _bars(title: str, summary: str, by: str) -> panels.BarPlot:
    return panels.BarPlot(title=title, metrics=[summary], groupby=panels.Config(by), groupby_aggfunc="mean")
