"""From a call to a recipe's command line."""

import os
import sys
from typing import Any

from padless.api.child import run_child
from padless.api.data import data_settings, with_paths
from padless.api.kept import removing_afterwards
from padless.api.overrides import Overrides, as_arguments, key_of
from padless.api.result import Result
from padless.api.rewards import Rewards, Weights, reward_settings
from padless.paths import recipe_file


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
