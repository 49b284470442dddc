"""A run's headline metric, the one number that it is judged by, and the ranking of steps by a metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.checkpoints.migrate import find_unrecorded_best_steps
from padless.config.tree import get_nested
from padless.logging.files import read_history, read_run_metadata

# In order of preference. Accuracy comes first, because a preference loss changes with beta and with its kind.
HELD_OUT_METRICS = ("eval/accuracy", "eval/loss")
# The reward comes first, because a policy-gradient loss says nothing about how well a run did.
TRAINING_METRICS = ("reward/mean", "train/loss")

History = Sequence[Mapping[str, float]]  # the lines of a metrics.jsonl
RankingKey = tuple[int, float]


@dataclass(frozen=True)
class Headline:
    """The name and the value of the metric that sums up a run."""

    key: str
    value: float  # not finite if the run diverged


def lower_is_better(key: str) -> bool:
    """Return whether a metric is a loss. Only the key's last part counts: `eval/glossary/reward` is none."""
    return "loss" in key.rpartition("/")[2]


def ranking_key(key: str, metrics: Mapping[str, float]) -> RankingKey:
    """Return a sort key that ranks a step by `metrics[key]`, with the better step higher.

    A step with fewer unscored episodes always ranks higher, because the unscored ones may be the worst.
    """
    return -unscored_tenths(key, metrics), -metrics[key] if lower_is_better(key) else metrics[key]


def unscored_tenths(key: str, metrics: Mapping[str, float]) -> int:
    """Return the share of episodes that the reward metric `key` leaves out, in whole tenths from 0 to 10.

    If every episode was cut off, all count as unscored: none shows what a finished episode would get.
    """
    section, _, name = key.rpartition("/")
    if not name.startswith(("reward", "pass@")):
        return 0
    share = 1 if metrics.get(f"{section}/cut_off") == 1 else metrics.get(f"{section}/unscored", 0)
    return int(10 * share + 1e-6)


def best_step(history: History, key: str) -> Mapping[str, float] | None:
    """Return the metrics of the step that ranks highest by `key`. The starting model is not a candidate."""
    candidates = [line for line in history if key in line and line["step"]]
    return max(candidates, key=lambda line: ranking_key(key, line), default=None)


def exportable_steps(folder: Path, metadata: dict[str, Any], history: History) -> History:
    """Return the metrics of the steps that may have been exported as `model/`, given the run's `run.json`.

    Under `checkpoint.best` the log alone cannot tell. A step may have lost its checkpoint before a resume
    asked for the best one, or may have been evaluated again since.
    """
    if not get_nested(metadata, ("config", "checkpoint", "best")):
        return history
    if "best" in metadata:
        return [metadata["best"]] if metadata["best"] else history[-1:]
    return find_unrecorded_best_steps(folder, history)


def held_out_headline(history: History, best: str | None = None, by_reward: bool = True) -> Headline | None:
    """Return the held-out headline of the model that a run exports, or None if it has none.

    That model is the last one, or the best by the metric `best`, which is `checkpoint.best`. `by_reward` is
    False for a run that logs a reward but does not learn from it.
    """
    if best and (line := best_step(history, best)):
        return Headline(best, line[best])
    # Only the last evaluation describes this model, even if it has no reward because nothing was graded.
    last = next((line for line in reversed(history) if any(key.startswith("eval/") for key in line)), {})
    for key in filter(None, (best, "eval/reward" if by_reward else None, *HELD_OUT_METRICS)):
        if key in last:
            return Headline(key, last[key])
    return None


def training_headline(history: History) -> Headline | None:
    """Return a headline for a run with nothing held out: the mean over its last tenth, to reduce noise."""
    for key in TRAINING_METRICS:
        if values := [line[key] for line in history if key in line]:
            last = values[-max(len(values) // 10, 1) :]
            return Headline(key, sum(last) / len(last))
    return None


def read_headline(folder: Path) -> Headline | None:
    """Read the held-out headline from a run's folder. Return None if there is none or it is not finite."""
    metadata = read_run_metadata(folder / "run.json")
    best = get_nested(metadata, ("config", "checkpoint", "best"))
    steps = exportable_steps(folder, metadata, read_history(folder))
    headline = held_out_headline(steps, best, metadata["judged_by_reward"])
    return headline if headline and math.isfinite(headline.value) else None
