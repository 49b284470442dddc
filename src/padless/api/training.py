"""`padless.train` and the `Result` that it returns."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from padless.api.child import run_child
from padless.api.data import data_overrides, stage_nested_datasets
from padless.api.overrides import Overrides, format_overrides
from padless.api.rewards import Rewards, Weights, reward_overrides
from padless.api.staging import staging_scope
from padless.config.tree import override_key
from padless.logging.files import read_history
from padless.logging.headline import read_headline
from padless.paths import recipe_file


@dataclass(frozen=True)
class Result:
    """A finished run: its folder, the models that it saved, and its metrics."""

    folder: Path
    model: Path | None  # None after a dry run or an evaluation
    adapter: Path | None  # under LoRA
    figure: float | None  # the saved model's held-out metric
    figure_name: str | None  # that metric's name, such as eval/reward
    metrics: dict[str, float] = field(repr=False)  # each metric's last value
    history: list[dict[str, float]] = field(repr=False)  # the metrics of each step

    @classmethod
    def from_folder(cls, folder: Path) -> "Result":
        history, headline = read_history(folder), read_headline(folder)
        model, adapter = folder / "model", folder / "adapter"
        return cls(
            folder,
            model=model if model.is_dir() else None,
            adapter=adapter if adapter.is_dir() else None,
            figure=headline.value if headline else None,
            figure_name=headline.key if headline else None,
            metrics={key: value for line in history for key, value in line.items()},
            history=history,
        )


def train(
    recipe: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Rewards | None = None,
    reward_weights: Weights | None = None,
    nproc: int | None = None,
) -> Result:
    """Run a recipe in a child process, show its output, and return its folder, model and metrics.

        result = padless.train("grpo", {"optimizer.lr": 1e-5}, dataset=rows, rewards=[is_short])

    recipe: the name of a bundled recipe, such as "sft", or the path of a copy.
    overrides: a dict of values, which are never parsed as Hydra's syntax, or a list of `key=value` strings.
    dataset, eval_dataset: a `Dataset`, a `DataFrame`, a list of dicts or a path. `dataset` may also be a
        `DatasetDict` with both splits, and `eval_dataset` a dict of datasets, each with its own metrics.
    rewards: callables, or a dict of them by name. Copies of them run in another process.
    reward_weights: a list in the rewards' order, or a dict by name.
    nproc: the number of processes, one for each GPU.

    A user's mistake raises `UserError`, and any other failure `RunFailed`.
    On an interrupt, the run saves a checkpoint before it ends.
    """
    script = recipe_file(os.fspath(recipe)).absolute()
    launcher = [] if nproc is None else ["-P", "-m", "padless", "launch", f"--nproc={nproc}"]
    with staging_scope():
        arguments = build_arguments(overrides, dataset, eval_dataset, rewards, reward_weights)
        return Result.from_folder(run_child([sys.executable, *launcher, str(script), *arguments]))


def build_arguments(
    overrides: Overrides,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Rewards | None = None,
    reward_weights: Weights | None = None,
) -> list[str]:
    """Stage the datasets and rewards as files, and return the recipe's command-line arguments."""
    arguments = format_overrides(stage_nested_datasets(overrides))
    given_keys = set(map(override_key, arguments))
    staged = reward_overrides(rewards, reward_weights, given_keys) | data_overrides(
        dataset, eval_dataset, given_keys
    )
    return [*arguments, *format_overrides(staged)]
