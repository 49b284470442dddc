"""The settings in which runs differ: what kind they are, and the order that they put the runs in."""

import math
from dataclasses import dataclass
from typing import Any

from padless.config.defaults import at
from padless.report.runs import LoggedRun

# A name stands for itself and for every key under it.
SPEED = (
    *("padding", "sampler", "microbatch", "distributed", "engine", "assume", "rollout.cache_gib"),
    *("train.precision", "train.compile", "train.gradient_checkpointing"),
)
BOOKKEEPING = ("logger", "checkpoint.every", "checkpoint.keep", "eval.every", "engine.url")


@dataclass(frozen=True)
class Setting:
    key: str
    values: list[str]  # one a run

    @property
    def is_seed(self) -> bool:
        return self.key.rpartition(".")[2] == "seed"

    @property
    def numbers(self) -> list[float | None]:
        return list(map(_number, self.values))

    @property
    def is_numeric(self) -> bool:
        """Whether its values have an order that means something. One of them may be null."""
        return not self.is_seed and len(set(self.numbers) - {None}) > 1

    @property
    def places(self) -> list[int]:
        """Of each run's value among the different ones: numbers rising, then words as they came."""
        values = [text if number is None else number for text, number in zip(self.values, self.numbers)]
        order = sorted(dict.fromkeys(values), key=lambda value: math.inf if isinstance(value, str) else value)
        return list(map(order.index, values))

    def is_under(self, *names: str) -> bool:
        return any(f"{self.key}.".startswith(f"{name}.") for name in names)


def varied(runs: list[LoggedRun]) -> list[Setting]:
    """In the order of the command line. A run that did not override a key has its config's value."""
    given = [dict(map(_key_and_value, run.overrides)) for run in runs]
    settings = [Setting("recipe", [run.recipe for run in runs])] + [
        Setting(key, [own.get(key, _configured(run.config, key)) for run, own in zip(runs, given)])
        for key in dict.fromkeys(key for own in given for key in own)
    ]
    return [each for each in settings if any(each.places) and not each.is_under(*BOOKKEEPING)]


def in_order(runs: list[LoggedRun]) -> list[LoggedRun]:
    places = [setting.places for setting in varied(runs)]
    return [runs[n] for n in sorted(range(len(runs)), key=lambda n: [each[n] for each in places])]


def compares_speed(settings: list[Setting]) -> bool:
    """Seeds only repeat a comparison."""
    compared = [setting for setting in settings if not setting.is_seed]
    return bool(compared) and all(setting.is_under(*SPEED) for setting in compared)


def families(settings: list[Setting], apart_from: Setting) -> list[int]:
    """A number for each run, equal for the runs that differ in that one setting alone."""
    others = [setting.places for setting in settings if setting is not apart_from]
    rest = [tuple(places[run] for places in others) for run in range(len(apart_from.values))]
    return list(map(sorted(set(rest)).index, rest))


def _key_and_value(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    return key.lstrip("+~"), value


def _configured(config: Any, key: str) -> str:
    found = at(config, tuple(key.split(".")))
    value = found.get("name") if isinstance(found, dict) else found  # a group's option
    return "(not set)" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
