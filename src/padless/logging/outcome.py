"""What a run came to, read from its folder."""

import math
from pathlib import Path

from padless.config.headline import Headline, held_out_headline
from padless.logging.files import history_of, read_facts


def held_out_figure(folder: Path) -> Headline | None:
    """Of the model that was saved. None if nothing was held out, or the figure is not finite."""
    facts = read_facts(folder / "run.json")
    best = facts.get("config", {}).get("checkpoint", {}).get("best")
    headline = held_out_headline(history_of(folder), best, facts.get("judged_by_reward", True))
    return headline if headline and math.isfinite(headline.value) else None
