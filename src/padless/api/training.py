"""What `padless.train` returns."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from padless.api.child import run_child
from padless.api.data import data_settings, with_paths
from padless.api.overrides import Overrides, as_arguments, key_of
from padless.api.rewards import Rewards, Weights, reward_settings
from padless.api.staging import removing_afterwards
from padless.logging.files import read_history
from padless.logging.headline import read_headline
from padless.paths import recipe_file


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path | None  # None after a dry run or an evaluation
    adapter: Path | None  # under LoRA
    figure: float | None  # held out, of the model that was saved
    figure_name: str | None  # such as eval/reward
    metrics: dict[str, float] = field(repr=False)  # the last value of each
    history: list[dict[str, float]] = field(repr=False)  # one dict a step

    @classmethod
    def of(cls, folder: Path) -> "Result":
        history, figure = read_history(folder), read_headline(folder)
        model, adapter = (path if (path := folder / name).is_dir() else None for name in ("model", "adapter"))
        return cls(
            folder,
            model,
            adapter,
            figure.value if figure else None,
            figure.key if figure else None,
            {key: value for line in history for key, value in line.items()},
            history,
        )


# MERGED: From a call to a recipe's command line.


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

    recipe: a bundled one's name, such as "sft", or the path of a copy.
    overrides: a dict, whose values are taken as they are, or a list of Hydra's strings.
    dataset, eval_dataset: a `Dataset`, a `DataFrame`, a list of dicts or a path. Or a `DatasetDict` for both.
        A dict of them as `eval_dataset` gives each a curve of its own.
    rewards: callables, or a dict of them by name. Copies of them run in another process.
    reward_weights: a list in the rewards' order, or a dict by name.
    nproc: the number of processes, one for each GPU.

    A mistake raises `UserError`, and any other failure `RunFailed`. An interrupt saves a checkpoint first.
    """
    script = recipe_file(os.fspath(recipe)).absolute()
    launcher = [] if nproc is None else ["-P", "-m", "padless", "launch", f"--nproc={nproc}"]
    with removing_afterwards():
        arguments = command_line(overrides, dataset, eval_dataset, rewards, reward_weights)
        return Result.of(run_child([sys.executable, *launcher, str(script), *arguments]))


def command_line(
    overrides: Overrides,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Rewards | None = None,
    reward_weights: Weights | None = None,
) -> list[str]:
    arguments = as_arguments(with_paths(overrides))
    given = set(map(key_of, arguments))
    settings = reward_settings(rewards, reward_weights, given) | data_settings(dataset, eval_dataset, given)
    return [*arguments, *as_arguments(settings)]
