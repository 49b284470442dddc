"""A run's datasets: the one in `data`, or the weighted mix in `data.sources`, and those in `eval.sets`.

Hydra holds the entries of `data.sources` and `eval.sets` as plain dicts, because it cannot add a typed one
from the command line. This module validates each entry, and fills in what it inherits from the top-level
config.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from padless.config.data import BUILT_IN_TASKS, RUN_WIDE_KEYS, DataConfig, as_list, reads_key
from padless.config.env import AGENT_DEFAULTS, BUILT_IN_ENVS, BUILT_IN_PREFIX, EnvConfig
from padless.config.fields import validate
from padless.config.hints import find_nearest
from padless.config.reward import RewardConfig
from padless.config.tree import omegaconf_errors, to_dataclass
from padless.errors import UserError

T = TypeVar("T")

SOURCES, SETS = "data.sources", "eval.sets"
_DATA_KEYS = [spec.name for spec in fields(DataConfig) if spec.name not in RUN_WIDE_KEYS]
_TRAINING_ONLY_KEYS = ("eval_path", "eval_split", "eval_fraction", "size", "buffer_size")
ENTRY_KEYS = {
    SOURCES: [*_DATA_KEYS, "weight", "reward", "env"],
    SETS: [*(key for key in _DATA_KEYS if key not in _TRAINING_ONLY_KEYS), "max_examples", "reward", "env"],
}
# The keys that an entry of `data.sources` or `eval.sets` inherits from the top-level `data` section.
_INHERITED_KEYS = (
    *("system_prompt", "prompt_template", "strict_columns", "max_dropped", "eval_fraction"),
    *("overlong", "txt_format", "streaming", "image_folder"),
)
_TASK_REWARDS = {"cities": "f1", "calculator": "math", "shapes": "exact"}
_REWARD_NAMES = ("f1", "exact", "math", "none")  # the rewards that need no further key


@dataclass(frozen=True)
class DataSource:
    """One dataset of a run, with the reward and the environment that apply to it."""

    name: str  # empty for the run's own data, if that is not a mix
    data: DataConfig
    reward: RewardConfig
    env: EnvConfig
    section: str = ""  # SOURCES or SETS
    weight: float | None = None
    max_examples: int | None = None  # the most examples that an evaluation takes
    own_sections: tuple[str, ...] = ()  # which of `reward` and `env` it does not share with the run
    # An evaluation set reuses the training data's `columns` and `ignore_columns`, if it has those columns.
    inherited_columns: dict[str, str] = field(default_factory=dict)
    inherited_ignored: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The config key that defines this dataset, such as `data.sources.math`."""
        return f"{self.section}.{self.name}"

    @property
    def is_eval_set(self) -> bool:
        return self.section == SETS


@dataclass
class _EntryNumbers:
    """The numeric keys of an entry of `data.sources` or `eval.sets`, as a dataclass for type checking."""

    weight: float | None = None
    max_examples: int | None = None


def is_source_name(name: str) -> bool:
    """Return whether `name` is a valid name for a dataset, whose metrics are `eval/<name>/<metric>`.

    Names that start with `reward_` are not, because reward functions log under `eval/reward_<function>/`.
    """
    return bool(re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII)) and not name.startswith("reward_")


def build_sources(run: DataSource, eval_sets: dict[str, Any]) -> dict[str, DataSource]:
    """Return the training datasets and then the evaluation sets, each sorted by name.

    `run` holds the top-level `data`, `reward` and `env` sections. Sorting makes the order of the overrides
    irrelevant.
    """
    sources = {} if run.data.source == "mix" else {"": run}
    for section, entries in ((SOURCES, run.data.sources), (SETS, eval_sets)):
        for name, entry in sorted(entries.items()):
            if not is_source_name(name):
                raise UserError(
                    f"{section}: {name!r} is not a valid name. Use letters, digits, - and _, and do not "
                    "start with reward_."
                )
            if name in sources:
                raise UserError(
                    f"{SOURCES} and {SETS} both have `{name}`, so their metrics would clash. Rename one."
                )
            if entry is None:  # null removes an entry that a YAML file added
                continue
            source = _build_source(replace(run, name=name, section=section), entry)
            sources[name] = _inherit_columns(source, entry, sources) if source.is_eval_set else source
    weights = [source.weight for source in sources.values() if source.section == SOURCES]
    if weights and all(weight == 0 for weight in weights):
        raise UserError(f"Every weight in {SOURCES} is 0, so there is no data to train on.")
    if run.data.compat_version == 1 and 0 in weights:
        sources |= {name: replace(item, weight=1) for name, item in sources.items() if item.weight is None}
    return sources


@contextmanager
def errors_in_source(source: DataSource) -> Iterator[None]:
    """Prefix a `UserError` raised in the block with its dataset's config key, as "In data.sources.math: "."""
    try:
        yield
    except UserError as error:
        if source.name:
            error.args = (f"In {source.key}: {error}",)
        raise


def _build_source(run: DataSource, entry: Any) -> DataSource:
    """Validate one dataset's entry in `data.sources` or `eval.sets`, and return its complete config.

    Settings that the entry leaves out default to those in `run`, which holds the top-level `data`, `reward`
    and `env` sections.
    """
    key, known = run.key, ENTRY_KEYS[run.section]
    if not isinstance(entry, dict):
        raise UserError(f"{key} must be a mapping, such as {{path: rows.jsonl}}, not {entry!r}.")
    for name in entry:
        if name in RUN_WIDE_KEYS:
            raise UserError(f"{key}.{name}: there is one data.{name} for the whole run.")
        if name not in known:
            nearest = find_nearest(str(name), known)
            hint = f" Did you mean `{nearest}`?" if nearest else ""
            raise UserError(f"{key} has no key `{name}`.{hint} Its keys: {', '.join(known)}.")
    numbers = _merge_entry(_EntryNumbers(max_examples=run.max_examples), entry, key)
    for name, value in vars(numbers).items():
        if value is not None and not 0 <= value < math.inf:
            raise UserError(f"{key}.{name} must be at least 0, and finite, not {value}.")

    own_env = _build_env(entry.get("env"), f"{key}.env")
    data = _build_data(run, entry, own_env or EnvConfig())
    reward_entry = entry.get("reward")
    if reward_entry is None and data.source in _TASK_REWARDS:
        reward_entry = _TASK_REWARDS[data.source]
    elif reward_entry is None and own_env and own_env.active:
        reward_entry = "none"
    own_reward = _build_reward(reward_entry, run.reward, f"{key}.reward")
    source = replace(
        run,
        data=data,
        reward=own_reward or run.reward,
        env=own_env or run.env,
        own_sections=tuple(name for name, value in (("reward", own_reward), ("env", own_env)) if value),
        **vars(numbers),
    )
    with errors_in_source(source):
        validate(data, f"{key}.")
        for section in source.own_sections:
            validate(getattr(source, section), f"{key}.{section}.")
    if data.source == "env" and not source.env.active:
        raise UserError(f"{key} takes its prompts from an environment. Give it `env`.")
    if source.is_eval_set and reads_key(data.source, "split"):
        # Present an evaluation set to the data loaders as a dataset with only a held-out split.
        held_out = replace(data, path=None, split=None, eval_path=data.path, eval_split=data.split)
        return replace(source, data=held_out)
    return source


def _inherit_columns(
    eval_set: DataSource, entry: dict[str, Any], sources: dict[str, DataSource]
) -> DataSource:
    """Give an evaluation set the training data's column names and file format, unless `entry` sets them.

    A file then gives the same metrics under `eval.sets` as under `data.eval_path`. With several training
    datasets, the one that reads the same file or Hub dataset is copied, if there is one.
    """
    locations = _locations(eval_set.data)
    same_file = [
        item for item in sources.values() if not item.is_eval_set and _locations(item.data) & locations
    ]
    training = same_file[0] if same_file else sources.get("")
    if not training or not reads_key(eval_set.data.source, "columns"):
        return eval_set
    file_format = {key: getattr(training.data, key) for key in ("encoding", "quoting") if key not in entry}
    own_columns = entry.get("columns") or {}
    return replace(
        eval_set,
        data=replace(eval_set.data, **file_format) if same_file else eval_set.data,
        inherited_columns={
            role: name
            for role, name in vars(training.data.columns).items()
            if name and role not in own_columns
        },
        inherited_ignored=() if "ignore_columns" in entry else tuple(training.data.ignore_columns),
    )


def _locations(data: DataConfig) -> set[str]:
    """Return the absolute paths and the Hub name that `data` reads."""
    paths = {str(Path(str(path)).resolve()) for path in (*as_list(data.path), *as_list(data.eval_path))}
    return paths | ({data.name} if data.name else set())


def _build_data(run: DataSource, entry: dict[str, Any], env: EnvConfig) -> DataConfig:
    source = entry.get("source") or _infer_source(entry, env)
    if not source or source == "mix":
        raise UserError(
            f"{run.key} names no data. Give it `path` (a file), `name` (a Hub dataset), `env` (an "
            "environment), or `source` (a built-in toy dataset)."
        )
    inherited = [name for name in _INHERITED_KEYS if reads_key(source, name)]
    if run.is_eval_set or entry.get("eval_path") or entry.get("eval_split"):
        inherited = [name for name in inherited if name != "eval_fraction"]
    if source == "env":
        inherited.remove("prompt_template")
    if entry.get("streaming", run.data.streaming):
        inherited.append("buffer_size")
    values = {name: getattr(run.data, name) for name in (*inherited, *RUN_WIDE_KEYS) if name != "sources"}
    base = DataConfig(source, location=run.key, **values)
    if run.is_eval_set and reads_key(source, "split"):
        base.split = "test" if source == "hub" else None
    return replace(_merge_entry(base, entry, run.key), source=source)


def _infer_source(entry: dict[str, Any], env: EnvConfig) -> str | None:
    """Infer a dataset's `source` from its keys: `hub` if it has `name`, `file` if `path`, and so on."""
    if entry.get("name"):
        return "hub"
    if entry.get("path") or entry.get("eval_path"):
        return "file"
    if not env.active:
        return None
    task = str(env.path).removeprefix(BUILT_IN_PREFIX)
    return task if env.built_in and task in BUILT_IN_TASKS else "env"


def _build_reward(entry: Any, run: RewardConfig, key: str) -> RewardConfig | None:
    """Convert a dataset entry's `reward` (a name, a list of names, or a dict) to a `RewardConfig`.

    In a dict, `path`, `name_or_path` or `url` turns on the file, model or judge reward, with a weight of 1.
    """
    if entry is None:
        return None
    base = RewardConfig(
        timeout=run.timeout, concurrency=run.concurrency, max_tokens=run.max_tokens, location=key
    )
    if not isinstance(entry, dict):
        names = entry if isinstance(entry, list) else [entry]
        if not all(name in _REWARD_NAMES for name in names):
            raise UserError(
                f"{key} must be {', '.join(_REWARD_NAMES)}, {{path: <a Python file>}}, "
                f"{{name_or_path: <a reward model>}} or {{url: ..., model: ..., prompt: ...}}, not {entry!r}."
            )
        return replace(base, weights={name: 1.0 for name in names if name != "none"})
    reward = _merge_entry(base, entry, key, strict=True)
    given = {"file": reward.path, "model": reward.name_or_path, "judge": reward.url}
    implied = {name: 1.0 for name, value in given.items() if value}
    return replace(reward, weights=implied | reward.weights)


def _build_env(entry: Any, key: str) -> EnvConfig | None:
    """Convert a dataset's `env` setting (a built-in name, `none`, or a dict) to an `EnvConfig`."""
    if entry is None:
        return None
    if isinstance(entry, dict):
        if "name" not in entry:
            raise UserError(f"{key} needs `name`: text, tools or agent.")
        defaults = AGENT_DEFAULTS if entry["name"] == "agent" else {}
        return _merge_entry(EnvConfig(location=key, **defaults), entry, key, strict=True)
    if entry == "none":
        return EnvConfig(location=key)
    if entry not in list(BUILT_IN_ENVS):
        raise UserError(
            f"{key} must be {', '.join(BUILT_IN_ENVS)}, none, or {{name: <text, tools or agent>, path: "
            f"<a Python file>}}, not {entry!r}."
        )
    return EnvConfig(path=BUILT_IN_PREFIX + entry, location=key, **BUILT_IN_ENVS[entry])


def _merge_entry(base: T, entry: dict[str, Any], key: str, strict: bool = False) -> T:
    """Return a copy of the dataclass `base` with the values of the dict `entry`, cast to the fields' types.

    Keys that `base` lacks are an error if `strict`, and are ignored otherwise.
    """
    given = {name: value for name, value in entry.items() if strict or name in vars(base)}
    with omegaconf_errors(f"{key}."):
        values = to_dataclass(type(base), given)
    return replace(base, **{name: getattr(values, name) for name in given})  # type: ignore[type-var]
