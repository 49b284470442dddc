"""A run's headline metric, the one number that it is judged by, and the ranking of steps by a metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.checkpoints.migrate import find_unrecorded_best_steps
from padless.config.tree import get_nested
from padless.logging.files import read_history, read_run_metadata

# The first of these that a run logs sums it up. Accuracy is first: DPO's loss is not comparable across betas.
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
    """Return whether a metric is a loss, that is, whether the part after its last `/` contains "loss"."""
    return "loss" in key.rpartition("/")[2]


def ranking_key(key: str, metrics: Mapping[str, float]) -> RankingKey:
    """Return a sort key that ranks a step by `metrics[key]`, with the better step higher.

    For a reward, a step at which fewer samples failed to get a score ranks higher first, because the unscored
    samples may be the worst ones.
    """
    return -unscored_tenths(key, metrics), -metrics[key] if lower_is_better(key) else metrics[key]


def unscored_tenths(key: str, metrics: Mapping[str, float]) -> int:
    """Return how many tenths (0 to 10) of the samples behind the reward metric `key` got no score.

    If every episode hit the length limit, all count as unscored, since none shows what a finished one gets.
    """
    section, _, name = key.rpartition("/")
    if not name.startswith(("reward", "pass@")):
        return 0
    share = 1 if metrics.get(f"{section}/cut_off") == 1 else metrics.get(f"{section}/unscored", 0)
    failed = metrics.get(f"{section}/failed", 0)  # `share` is of the episodes that did not fail
    return int(10 * (failed + (1 - failed) * share) + 1e-6)


def best_step(history: History, key: str) -> Mapping[str, float] | None:
    """Return the metrics of the step that ranks highest by `key`. The starting model is not a candidate."""
    candidates = [line for line in history if key in line and line["step"]]
    return max(candidates, key=lambda line: ranking_key(key, line), default=None)


def exportable_steps(folder: Path, metadata: dict[str, Any], history: History) -> History:
    """Return the logged metrics of the steps whose weights may be the run's final `model/` folder.

    `metadata` is the run's `run.json`. With `checkpoint.best` the best logged step need not be the exported
    one: its checkpoint may have been deleted, or a resume may have evaluated it again.
    """
    if not get_nested(metadata, ("config", "checkpoint", "best")):
        return history
    if "best" in metadata:
        return [metadata["best"]] if metadata["best"] else history[-1:]
    return find_unrecorded_best_steps(folder, history)


def held_out_headline(history: History, best: str | None = None, by_reward: bool = True) -> Headline | None:
    """Return the main eval metric (reward, accuracy or loss) of the model that a run exports, or None.

    That model is the last one, or the best by the metric named `best`. `by_reward` is False for a run that
    logs a reward but does not learn from it.
    """
    if best and (line := best_step(history, best)):
        return Headline(best, line[best])
    # Never fall back on an earlier evaluation, which scored other weights, even if the last has no reward.
    last = next((line for line in reversed(history) if any(key.startswith("eval/") for key in line)), {})
    for key in filter(None, (best, "eval/reward" if by_reward else None, *HELD_OUT_METRICS)):
        if key in last:
            return Headline(key, last[key])
    return None


def training_headline(history: History) -> Headline | None:
    """Sum up a run with no eval data: its mean training reward, or loss, over the last tenth of its steps."""
    for key in TRAINING_METRICS:
        if values := [line[key] for line in history if key in line]:
            last = values[-max(len(values) // 10, 1) :]
            return Headline(key, sum(last) / len(last))
    return None


def read_headline(folder: Path) -> Headline | None:
    """Read the exported model's main eval metric from a run's folder. None if it is missing or not finite."""
    metadata = read_run_metadata(folder / "run.json")
    best = get_nested(metadata, ("config", "checkpoint", "best"))
    steps = exportable_steps(folder, metadata, read_history(folder))
    headline = held_out_headline(steps, best, metadata["judged_by_reward"])
    return headline if headline and math.isfinite(headline.value) else None
