"""The rules for episodes without a real score. A missing score is NaN, never 0.

unscored     No reward scored the episode. It counts in no mean, baseline or loss, nor in a denominator.
dropped      The prompt leaves no room for a reply. The episode is never run, so it is unscored too.
             `data.max_dropped` limits the share of such prompts, as it limits a file's overlong rows.
failed       The agent or the environment raised or timed out. It is unscored too: see `failures.py`.
ended early  A reply was cut off, or the context filled up, with turns left. Leaving the episode out would
             let the model escape penalties, so it forfeits: the environment gets `FORFEITED_REPLY` for each
             remaining turn, and the episode gets the lowest reward of any episode in its batch.
"""

import math
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import fmean

from padless.batch import Episode, Reply
from padless.envs.environments import EnvironmentFailed, Environments, EnvResult

# The reply that an environment gets for each turn that a cut-off episode has left. It is not a valid move in
# any game. An empty string would pass a test like `reply in answer`, and make `reply[0]` raise.
FORFEITED_REPLY = Reply("...")
# Until every example has been seen, stop only if the share dropped exceeds its limit by this many standard
# errors.
STANDARD_ERRORS = 4


def drop_missing(totals: list[float]) -> list[float]:
    """Return the scores that are not NaN."""
    return [total for total in totals if not math.isnan(total)]


def nothing_scored(metrics: dict[str, float], section: str) -> bool:
    """Return whether the metrics under `section` (such as `rollout` or `eval`) show no scored episode."""
    void = metrics.get(f"{section}/dropped", 0) + metrics.get(f"{section}/failed", 0)
    return metrics.get(f"{section}/unscored") == 1 or math.isclose(void, 1)


def forfeit(
    environments: Environments, handle: int, turns: int
) -> Generator[Future[EnvResult], EnvResult, list[EnvResult]]:
    """Send a placeholder reply for each turn that a cut-off episode has left, so the environment ends it.

    The environment can then penalise those turns as invalid moves.
    """
    results: list[EnvResult] = []
    for _ in range(turns):
        try:
            result = yield environments.step(handle, FORFEITED_REPLY)
        except EnvironmentFailed as error:
            error.args = (
                f"{error}\nThe episode had hit a token limit, so padless sent the placeholder reply "
                f"{FORFEITED_REPLY.text!r} for its remaining turns. Make the environment's step accept a "
                "reply that is not a valid move, or set rollout.forfeit=false.",
            )
            raise
        results.append(replace(result, messages=[]))
        if result.done:
            break
    return results


def apply_forfeits(totals: list[float], episodes: list[Episode]) -> list[float]:
    """Return the rewards, with each episode that hit a token limit given the lowest of them all.

    The lowest is taken over the whole batch of episodes, since in PPO or an evaluation a prompt may have only
    one episode.
    """
    lowest = min(drop_missing(totals), default=math.nan)
    return [
        lowest if episode.forfeits and not math.isnan(total) else total
        for total, episode in zip(totals, episodes, strict=True)
    ]


@dataclass
class DroppedTaskCounter:
    """Enforces `data.max_dropped`, the limit on the share of an environment's prompts that are too long.

    A prompt's length is known only after the environment's `reset`, so examples are counted as they are run.
    """

    size: int  # examples in the split
    max_dropped: float
    max_prompt_length: int
    config_key: str = "data.max_dropped"  # as this data source's config spells it
    _shares: dict[int, float] = field(default_factory=dict)  # by example: its latest group's dropped share
    _dropped: float = 0.0

    def count(self, groups: list[list[Episode]]) -> None:
        """Count a batch's prompts that were dropped as too long, and raise if clearly too many were."""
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
        # Suggest a limit with a margin for the examples not yet seen, so that the run does not stop again.
        enough = share if seen >= self.size else min(share + STANDARD_ERRORS * math.sqrt(0.25 / seen), 1)
        allow = f", or allow it with {self.config_key}={math.ceil(enough * 100) / 100:g}"
        raise EnvironmentFailed(
            f"Dropped {self._dropped:,.0f} of the {seen:,} examples seen so far ({share:.0%}): their "
            f"prompts have over {self.max_prompt_length:,} tokens, counting the text from the environment's "
            "reset and any tool descriptions. Shorten that text, or raise data.max_length (the model's "
            f"context and rollout.max_new_tokens also limit a prompt){'' if none_left else allow}."
        )
