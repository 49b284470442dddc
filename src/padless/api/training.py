"""`padless.train`, the `Result` that it returns, and the conversion of its arguments to Hydra overrides."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from padless.api.callables import Agent, Environment, Rewards, Tools, Weights, callable_overrides
from padless.api.child import run_child
from padless.api.data import data_overrides, stage_nested_datasets
from padless.api.staging import staging_scope
from padless.config.tree import escape_interpolations, override_key
from padless.errors import UserError
from padless.launch.arguments import CONFIG_FLAGS, SWEEP_FLAGS
from padless.logging.files import read_history
from padless.logging.headline import read_headline
from padless.paths import recipe_file

Overrides = Mapping[str, Any] | Sequence[str]

KEYWORDS = ("null", "true", "false", "inf", "nan")  # words that Hydra does not read as text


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
    environment: Environment | None = None,
    tools: Tools | None = None,
    agent: Agent | None = None,
    nproc: int | None = None,
) -> Result:
    """Run a recipe in a child process, show its output, and return its folder, model and metrics.

        result = padless.train("grpo", {"optimizer.lr": 1e-5}, dataset=rows, rewards=[is_short])

    recipe: the name of a bundled recipe, such as "sft", or the path of a recipe's Python file.
    overrides: a dict of values, which are never parsed as Hydra's syntax, or a list of `key=value` strings.
    dataset, eval_dataset: a `Dataset`, a `DataFrame`, a list of dicts or a path. `dataset` may also be a
        `DatasetDict` with both splits, and `eval_dataset` a dict of datasets, each with its own metrics.
    rewards: callables, or a dict of them by name. Copies of them run in another process.
    reward_weights: a list in the rewards' order, or a dict by name.
    environment: a class with `reset`, as a file at `env.path` would define it. With a `step` method it runs
        as `env=text`, and otherwise as `env=tools`, unless the overrides set `env`.
    tools: functions that the model may call, with or without an `environment`.
    agent: a function that calls the model itself, as the `run` of `env=agent` does.
    nproc: the number of processes, one for each GPU.

    A user's mistake raises `UserError`, and any other failure `RunFailed`.
    On an interrupt, the run saves a checkpoint before it ends.
    """
    script = recipe_file(os.fspath(recipe)).absolute()
    launcher = [] if nproc is None else ["-P", "-m", "padless", "launch", f"--nproc={nproc}"]
    with staging_scope():
        arguments = build_arguments(
            overrides, dataset, eval_dataset, rewards, reward_weights, environment, tools, agent
        )
        return Result.from_folder(run_child([sys.executable, *launcher, str(script), *arguments]))


def build_arguments(
    overrides: Overrides,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Rewards | None = None,
    reward_weights: Weights | None = None,
    environment: Environment | None = None,
    tools: Tools | None = None,
    agent: Agent | None = None,
) -> list[str]:
    """Write the datasets and code to temporary files, and return the recipe's command-line arguments."""
    arguments = format_overrides(stage_nested_datasets(overrides))
    given_keys = set(map(override_key, arguments))
    if tools and "env=text" in arguments:
        raise UserError("tools= needs env=tools, since a text environment gives the model no tools.")
    if environment and not agent and "env=agent" in arguments:
        environment, agent = None, environment
    if agent and "env" in given_keys and "env=agent" not in arguments:
        raise UserError("agent= needs env=agent. Leave `env` out of the overrides.")
    staged = callable_overrides(rewards, reward_weights, environment, tools, agent, given_keys)
    staged |= data_overrides(dataset, eval_dataset, given_keys)
    return [*arguments, *format_overrides(staged)]


def format_overrides(overrides: Overrides) -> list[str]:
    """Format overrides as arguments that Hydra parses back to the same values, with any flags first."""
    if isinstance(overrides, Mapping):
        arguments = [text for key, value in overrides.items() for text in _format_override(key, value)]
    elif isinstance(overrides, str) or not all(isinstance(text, str) for text in overrides):
        raise UserError('Give overrides as a dict, {"seed": 1}, or as a list of strings, ["seed=1"].')
    else:
        arguments = list(overrides)
    for argument in arguments:
        if argument in SWEEP_FLAGS or override_key(argument) == "hydra.mode":
            raise UserError("padless.train makes one run. For a sweep, call it in a loop.")
        if argument.startswith("-") and not argument.startswith(tuple(f"{flag}=" for flag in CONFIG_FLAGS)):
            raise UserError(
                f"padless.train takes no {argument}. It accepts only {'=..., '.join(CONFIG_FLAGS)}=..."
            )
    return sorted(arguments, key=lambda argument: not argument.startswith("-"))


def _format_override(key: Any, value: Any) -> Iterator[str]:
    if not isinstance(key, str) or not re.fullmatch(r"[+~]*[\w./@-]+", key):
        raise UserError(f"{key!r} is not a config key, such as optimizer.lr.")
    if key.startswith("-"):
        yield f"{key}={value}"
    elif key.startswith("~") and value is None:
        yield key
    elif isinstance(value, Mapping) and key.lstrip("+") == "optimizer.lr_scales":  # its keys are globs
        entries = ",".join(f"{glob}:{_format_value(scale, key)}" for glob, scale in value.items())
        yield f"{key}={{{entries}}}".replace("[", r"\[").replace("]", r"\]")
    elif isinstance(value, Mapping) and value:
        # `++` lets Hydra add an entry to a dict such as data.template_kwargs. Typos are caught later.
        for name, inner in value.items():
            yield from _format_override(f"++{key.lstrip('+')}.{_check_name(name, key)}", inner)
    else:
        yield f"{key}={_format_value(value, key)}"


def _format_value(value: Any, key: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return _quote(os.fsdecode(value))
    if isinstance(value, Mapping):
        items = (f"{_check_name(name, key)}:{_format_value(item, key)}" for name, item in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_format_value(item, key) for item in value)}]"
    raise UserError(f"{key} takes text, numbers, or lists and dicts of them, not a {type(value).__name__}.")


def _check_name(name: Any, key: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise UserError(f"{key.lstrip('+')}: Hydra cannot take {name!r} as a key. Use letters, digits and _.")
    return name


def _quote(text: str) -> str:
    """Quote a string unless Hydra would read it back unchanged without quotes."""
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII) and text.lower() not in KEYWORDS:
        return text
    return QuotedString(escape_interpolations(text), Quote.double).with_quotes()
