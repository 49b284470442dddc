"""A mix's sources and the named evaluation sets, each with the data, reward and environment that it comes to.

Under `data.sources` and `eval.sets` Hydra holds plain mappings, since it cannot add a typed one from the
command line. They get their types here.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from padless.config.data import BUILT_IN_TASKS, RUN_WIDE_KEYS, DataConfig, as_list, reads_key
from padless.config.env import BUILT_IN_ENVS, BUILT_IN_PREFIX, EnvConfig
from padless.config.evaluation import EvalConfig
from padless.config.fields import validate
from padless.config.reward import RewardConfig
from padless.config.tree import omegaconf_errors, to_dataclass
from padless.errors import UserError

T = TypeVar("T")

SOURCES, SETS = "data.sources", "eval.sets"
_DATA_KEYS = [each.name for each in fields(DataConfig) if each.name not in RUN_WIDE_KEYS]
_NOT_OF_A_SET = ("eval_path", "eval_split", "eval_fraction", "size")
_KEYS = {
    SOURCES: [*_DATA_KEYS, "weight", "reward", "env"],
    SETS: [*(key for key in _DATA_KEYS if key not in _NOT_OF_A_SET), "max_examples", "reward", "env"],
}
# The other keys describe one file or data set.
_INHERITED = ("system_prompt", "prompt_template", "strict_columns", "max_dropped", "eval_fraction")
_AS_HELD_OUT = {"path": "eval_path", "split": "eval_split"}  # a set is data with nothing to train on
_TASK_REWARDS = {"cities": "f1", "calculator": "math"}
_REWARD_NAMES = ("f1", "exact", "math", "none")  # those that need no other key


@dataclass(frozen=True)
class DataSource:
    name: str  # empty for the run's own data, where that is no mix
    data: DataConfig
    reward: RewardConfig
    env: EnvConfig
    section: str = ""  # SOURCES or SETS
    weight: float | None = None
    max_examples: int | None = None  # that an evaluation takes
    own: tuple[str, ...] = ()  # which of `reward` and `env` are not the run's
    # Of a set: the training data's `columns` and `ignore_columns`, which apply as far as they fit the set.
    inherited_columns: dict[str, str] = field(default_factory=dict)
    inherited_ignored: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.section}.{self.name}"

    @property
    def is_set(self) -> bool:
        return self.section == SETS


@dataclass
class _Numbers:
    weight: float | None = None
    max_examples: int | None = None


def build_sources(
    data: DataConfig, reward: RewardConfig, env: EnvConfig, sets: EvalConfig
) -> dict[str, DataSource]:
    """The sources and then the sets, each by name, so that the order of the settings changes nothing."""
    run = DataSource("", data, reward, env, max_examples=sets.max_examples)
    parts = {} if data.source == "mix" else {"": run}
    for section, entries in ((SOURCES, data.sources), (SETS, sets.sets)):
        for name, entry in sorted(entries.items()):
            if not re.fullmatch(r"(?!reward_)[A-Za-z0-9][\w-]*", name, re.ASCII):
                raise UserError(
                    f"{section}: {name!r} cannot name a curve. Use letters, digits, - and _, and do not "
                    "start with reward_."
                )
            if name in parts:
                raise UserError(
                    f"{SOURCES} and {SETS} both have `{name}`, whose curves would mix. Rename one."
                )
            if entry is not None:  # null takes out what a YAML file has put in
                part = _part(replace(run, name=name, section=section), entry)
                parts[name] = _read_like_training_data(part, entry, parts) if part.is_set else part
    weights = [part.weight for part in parts.values() if part.section == SOURCES]
    if weights and all(weight == 0 for weight in weights):
        raise UserError(f"Every weight in {SOURCES} is 0, so there is nothing to draw.")
    if data.compat_version == 1 and 0 in weights:
        parts |= {name: replace(part, weight=1) for name, part in parts.items() if part.weight is None}
    return parts


@contextmanager
def errors_in_source(part: DataSource) -> Iterator[None]:
    """An error from code that knows only the run's keys comes to name the part's."""
    try:
        yield
    except UserError as error:
        if part.name:
            error.args = (f"In {part.key}: {in_its_keys(part, str(error))}",)
        raise


def in_its_keys(part: DataSource, text: str) -> str:
    as_written = {new: old for old, new in _AS_HELD_OUT.items() if part.is_set}
    text = re.sub(
        rf"(?<![\w./-])data\.({'|'.join(_DATA_KEYS)})\b",
        lambda match: f"{part.key}.{as_written.get(match[1], match[1])}",
        text,
    )
    for section in part.own:
        keys = "|".join(each.name for each in fields(getattr(part, section)))
        text = re.sub(rf"(?<![\w./-])(?={section}\.(?:{keys})\b)", f"{part.key}.", text)
    return re.sub(rf"\bdata=(?=({'|'.join(BUILT_IN_TASKS)}|file|hub|env)\b)", "source=", text)


def _part(run: DataSource, entry: Any) -> DataSource:
    key, known = run.key, _KEYS[run.section]
    if not isinstance(entry, dict):
        raise UserError(f"{key} must be a mapping, such as {{path: rows.jsonl}}, not {entry!r}.")
    for name in entry:
        if name in RUN_WIDE_KEYS:
            raise UserError(f"{key}.{name}: there is one data.{name} for the whole run.")
        if name not in known:
            raise UserError(f"{key} has no key `{name}`. Its keys: {', '.join(known)}.")
    numbers = _with(_Numbers(max_examples=run.max_examples), entry, key)
    for name, value in vars(numbers).items():
        if value is not None and not 0 <= value < math.inf:
            raise UserError(f"{key}.{name} must be at least 0, and finite, not {value}.")

    own_env = _env(entry.get("env"), f"{key}.env")
    env = own_env or run.env
    data = _data(run, entry, own_env or EnvConfig())
    reward = _reward(entry.get("reward"), run.reward, f"{key}.reward")
    if not reward and data.source in _TASK_REWARDS:
        reward = _reward(_TASK_REWARDS[data.source], run.reward, key)
    elif not reward and own_env and own_env.active:
        reward = _reward("none", run.reward, key)
    own = tuple(name for name, value in (("reward", reward), ("env", own_env)) if value)
    part = replace(run, data=data, reward=reward or run.reward, env=env, own=own, **vars(numbers))
    with errors_in_source(part):
        for section in ("data", *own):
            validate(getattr(part, section), f"{section}.")
    if data.source == "env" and not env.active:
        raise UserError(f"{key} takes its prompts from an environment. Give it `env`.")
    return replace(part, data=_held_out(data)) if part.is_set else part


def _read_like_training_data(
    part: DataSource, entry: dict[str, Any], parts: dict[str, DataSource]
) -> DataSource:
    """So that one file gives the same figures as a set and as held-out data. The set's own keys come first.

    In a mix, it is read like the source that has the same file or data set, if there is one.
    """
    alike = [each for each in parts.values() if not each.is_set and _places(each.data) & _places(part.data)]
    if not (model := alike[0] if alike else parts.get("")) or not reads_key(part.data.source, "columns"):
        return part
    of_the_file = {key: getattr(model.data, key) for key in ("encoding", "quoting") if key not in entry}
    named = entry.get("columns") or {}
    return replace(
        part,
        data=replace(part.data, **of_the_file) if alike else part.data,
        inherited_columns={
            role: name for role, name in vars(model.data.columns).items() if name and role not in named
        },
        inherited_ignored=() if "ignore_columns" in entry else tuple(model.data.ignore_columns),
    )


def _places(data: DataConfig) -> set[str]:
    paths = {str(Path(str(path)).resolve()) for path in (*as_list(data.path), *as_list(data.eval_path))}
    return paths | ({data.name} if data.name else set())


def _data(run: DataSource, entry: dict[str, Any], env: EnvConfig) -> DataConfig:
    if not (source := entry.get("source") or _source_of(entry, env)) or source == "mix":
        raise UserError(
            f"{run.key} needs its rows: `path`, `name` on the Hub, `env`, or a built-in task as `source`."
        )
    inherited = [name for name in _INHERITED if reads_key(source, name)]
    if run.is_set or entry.get("eval_path") or entry.get("eval_split"):
        inherited = [name for name in inherited if name != "eval_fraction"]
    if source == "env":
        inherited.remove("prompt_template")
    kept = {name: getattr(run.data, name) for name in (*inherited, *RUN_WIDE_KEYS) if name != "sources"}
    start = DataConfig(source, **kept)
    if run.is_set and reads_key(source, "split"):
        start.split = "test" if source == "hub" else None
    return replace(_with(start, entry, run.key), source=source)


def _source_of(entry: dict[str, Any], env: EnvConfig) -> str | None:
    if entry.get("name"):
        return "hub"
    if entry.get("path") or entry.get("eval_path"):
        return "file"
    task = str(env.path).removeprefix(BUILT_IN_PREFIX)
    return None if not env.active else task if env.built_in and task in BUILT_IN_TASKS else "env"


def _held_out(data: DataConfig) -> DataConfig:
    if not reads_key(data.source, "split"):
        return data
    return replace(data, path=None, split=None, eval_path=data.path, eval_split=data.split)


def _reward(entry: Any, run: RewardConfig, key: str) -> RewardConfig | None:
    """A name, a list of names, or the `reward` section's keys, where a file or a model implies its weight."""
    if entry is None:
        return None
    start = RewardConfig(timeout=run.timeout, concurrency=run.concurrency, max_tokens=run.max_tokens)
    if not isinstance(entry, dict):
        names = entry if isinstance(entry, list) else [entry]
        if not all(name in _REWARD_NAMES for name in names):
            raise UserError(
                f"{key} must be {', '.join(_REWARD_NAMES)}, {{path: <a Python file>}} or "
                f"{{name_or_path: <a reward model>}}, not {entry!r}."
            )
        return replace(start, weights={name: 1.0 for name in names if name != "none"})
    reward = _with(start, entry, key, strict=True)
    implied = {name: 1.0 for name, given in (("file", reward.path), ("model", reward.name_or_path)) if given}
    return replace(reward, weights=implied | reward.weights)


def _env(entry: Any, key: str) -> EnvConfig | None:
    if entry is None:
        return None
    if isinstance(entry, dict):
        if "name" not in entry:
            raise UserError(f"{key} needs `name`: text or tools.")
        return _with(EnvConfig(), entry, key, strict=True)
    if entry == "none":
        return EnvConfig()
    if entry not in list(BUILT_IN_ENVS):
        raise UserError(
            f"{key} must be {', '.join(BUILT_IN_ENVS)}, none, or {{name: <text or tools>, path: "
            f"<a Python file>}}, not {entry!r}."
        )
    return EnvConfig(path=BUILT_IN_PREFIX + entry, **BUILT_IN_ENVS[entry])


def _with(start: T, entry: dict[str, Any], key: str, strict: bool = False) -> T:
    """With the entry's values, typed. Unless `strict`, the keys that `start` lacks are another section's."""
    given = {name: value for name, value in entry.items() if strict or name in vars(start)}
    with omegaconf_errors(f"{key}."):
        values = to_dataclass(type(start), given)
    return replace(start, **{name: getattr(values, name) for name in given})  # type: ignore[type-var]
