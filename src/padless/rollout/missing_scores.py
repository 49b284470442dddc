"""What becomes of an episode that has no real score. A missing score is NaN, never 0.

unscored     no reward graded it. It is in no mean, baseline or loss, nor in the loss's denominator.
dropped      its task leaves no room for a reply. It is never played, and so is unscored too.
             `data.max_dropped` limits the share of such tasks, as it limits a file's overlong rows.
ended early  a reply was cut off, or the context filled up, with turns left. Leaving it out would hide
             a way to escape from costs, so it forfeits: the environment plays the remaining turns
             against `FORFEITED_REPLY`, and the episode gets the lowest reward of its rollout.
"""

import math
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import fmean

from padless.batch import Episode, Reply
from padless.envs import EnvironmentFailed, Environments, EnvResult

# No move in any game. It is not empty, since `reply in answer` would then hold, and `reply[0]` would raise.
FORFEITED_REPLY = Reply("...")
EARLY_ENDS = ("cut_off", "out_of_room")  # an episode that is out of turns has had all its chances
STANDARD_ERRORS = 4  # by which the tasks seen so far must pass the limit to speak for the rest


def drop_missing(totals: list[float]) -> list[float]:
    return [total for total in totals if not math.isnan(total)]


def nothing_scored(metrics: dict[str, float], section: str) -> bool:
    """Whether no episode had a score, by the figures under `section`: `rollout`, `eval` or `eval/<set>`."""
    return 1 in (metrics.get(f"{section}/unscored"), metrics.get(f"{section}/dropped"))


def forfeit(
    environments: Environments, handle: int, turns: int
) -> Generator[Future[EnvResult], EnvResult, list[EnvResult]]:
    """Plays the turns that are left without the model, so that the environment charges for them."""
    outcomes: list[EnvResult] = []
    while len(outcomes) < turns and not (outcomes and outcomes[-1].done):
        try:
            outcome = yield environments.step(handle, FORFEITED_REPLY)
        except EnvironmentFailed as error:
            raise EnvironmentFailed(
                f"{error}\nThe episode had ended early, so this turn's reply was {FORFEITED_REPLY.text!r}. "
                "Let step take a reply that is no move, or set rollout.forfeit=false."
            ) from error
        outcomes.append(replace(outcome, messages=[]))
    return outcomes


def apply_forfeits(totals: list[float], episodes: list[Episode]) -> list[float]:
    """Gives each graded episode that ended early the lowest of the totals.

    That of the whole rollout and not of its group, which in PPO or an evaluation may be one episode.
    """
    lowest = min(drop_missing(totals), default=math.nan)
    return [
        lowest if episode.end in EARLY_ENDS and not math.isnan(total) else total
        for total, episode in zip(totals, episodes, strict=True)
    ]


@dataclass
class DroppedTaskCounter:
    """Applies `data.max_dropped` to one split. A task's length is known only once `reset` has run for it."""

    size: int
    max_dropped: float
    max_prompt_length: int
    _shares: dict[int, float] = field(default_factory=dict)  # by example: of its latest group's episodes
    _dropped: float = 0.0

    def count(self, groups: list[list[Episode]]) -> None:
        """Raises as soon as it is clear that too many of the split's tasks are dropped."""
        for group in groups:
            index, share = group[0].index, fmean(episode.end == "dropped" for episode in group)
            self._dropped += share - self._shares.get(index, 0)
            self._shares[index] = share
        seen, limit = len(self._shares), self.max_dropped
        by_chance = STANDARD_ERRORS * math.sqrt(seen * limit * (1 - limit))
        none_left = 0 < self.size <= round(self._dropped, 6)
        if not none_left and self._dropped <= min(limit * self.size, limit * seen + by_chance) + 1e-6:
            return
        share = self._dropped / seen
        # With room for the tasks still to come, so that the run does not stop again.
        enough = share if seen >= self.size else min(share + STANDARD_ERRORS * math.sqrt(0.25 / seen), 1)
        allow = f", or allow it with data.max_dropped={math.ceil(enough * 100) / 100:g}"
        raise EnvironmentFailed(
            f"Dropped {self._dropped:,.0f} of the {seen:,} tasks seen so far ({share:.0%}): their prompts "
            f"have over {self.max_prompt_length:,} tokens with the text of the environment's reset and any "
            "tools. Shorten that text, or raise data.max_length (the model's context and "
            f"rollout.max_new_tokens also limit a prompt){'' if none_left else allow}."
        )
