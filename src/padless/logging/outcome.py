"""What a run came to, read from its folder."""

import math
from pathlib import Path
from typing import Any

from padless.config.headline import Headline, History, held_out_headline
from padless.logging.files import history_of, read_facts


def held_out_figure(folder: Path) -> Headline | None:
    """Of the model that was saved. None if nothing was held out, or the figure is not finite."""
    facts = read_facts(folder / "run.json")
    best = facts.get("config", {}).get("checkpoint", {}).get("best")
    lines = exportable_steps(folder, facts, history_of(folder))
    headline = held_out_headline(lines, best, facts.get("judged_by_reward", True))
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
