"""The one figure that a run is judged by, and which way is better."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.logging.files import read_history, read_run_metadata

# A preference loss changes with beta and with the kind of loss, and accuracy does not.
HELD_OUT_METRICS = ("eval/accuracy", "eval/loss")
TRAINING_METRICS = (
    "reward/mean",
    "train/loss",
)  # a policy-gradient loss says nothing about how well a run did

History = Sequence[Mapping[str, float]]  # the lines of a metrics.jsonl
RankingKey = tuple[int, float]


@dataclass(frozen=True)
class Headline:
    key: str
    value: float  # not finite if the run diverged


def lower_is_better(key: str) -> bool:
    """An evaluation set's name has no say: `eval/glossary/reward` is no loss."""
    return "loss" in key.rpartition("/")[2]


def ranking_key(key: str, figures: Mapping[str, float]) -> RankingKey:
    """Ranks a step by `figures[key]`. More is always better."""
    return -unscored_tenths(key, figures), -figures[key] if lower_is_better(key) else figures[key]


def unscored_tenths(key: str, figures: Mapping[str, float]) -> int:
    """How many of the episodes a reward says nothing about. Only steps that are alike in this compare.

    The unscored ones may be the worst. And if all were cut off, none has shown what playing would cost.
    """
    section, _, name = key.rpartition("/")
    if not name.startswith(("reward", "pass@")):
        return 0
    share = 1 if figures.get(f"{section}/cut_off") == 1 else figures.get(f"{section}/unscored", 0)
    return int(10 * share + 1e-6)


def held_out_headline(history: History, best: str | None = None, by_reward: bool = True) -> Headline | None:
    """Of the model that the run exports: the last one, or the best by `best`, which is `checkpoint.best`.

    A run that only logs its reward is not judged `by_reward`.
    """
    if best and (lines := [line for line in history if best in line and line["step"]]):
        return Headline(best, max(lines, key=lambda line: ranking_key(best, line))[best])
    # An earlier figure is another model's. The last evaluation has no reward if nothing in it was graded.
    last = next((line for line in reversed(history) if any(key.startswith("eval/") for key in line)), {})
    for key in filter(None, (best, "eval/reward" if by_reward else None, *HELD_OUT_METRICS)):
        if key in last:
            return Headline(key, last[key])
    return None


def training_headline(history: History) -> Headline | None:
    """For a run with nothing held out: a mean over its last tenth, since one step is mostly noise."""
    for key in TRAINING_METRICS:
        if values := [line[key] for line in history if key in line]:
            last = values[-max(len(values) // 10, 1) :]
            return Headline(key, sum(last) / len(last))
    return None


# MERGED: What a run came to, read from its folder.


def read_headline(folder: Path) -> Headline | None:
    """Of the model that was saved. None if nothing was held out, or the figure is not finite."""
    facts = read_run_metadata(folder / "run.json")
    best = facts.get("config", {}).get("checkpoint", {}).get("best")
    lines = exportable_steps(folder, facts, read_history(folder))
    headline = held_out_headline(lines, best, facts["judged_by_reward"])
    return headline if headline and math.isfinite(headline.value) else None


def exportable_steps(folder: Path, facts: dict[str, Any], history: History) -> History:
    """The figures of the steps that may be `model/`. `facts` is the run's `run.json`.

    Under `checkpoint.best` the log cannot tell: a step may have lost its checkpoint before a resume asked for
    the best, or have been evaluated again since.
    """
    if not facts.get("config", {}).get("checkpoint", {}).get("best"):
        return history
    if "best" in facts:
        return [facts["best"]] if facts["best"] else history[-1:]
    # Earlier releases did not record it.
    return [line for line in history if (folder / f"checkpoints/step_{line['step']:06d}").is_dir()] or history
