"""Episodes whose agent or environment raised or timed out: leaving them out, and stopping at too many."""

from dataclasses import dataclass, field

import numpy as np

from padless.batch import Completion, Episode, Example
from padless.chat.held_images import take_images
from padless.config import EnvConfig
from padless.envs.environments import EnvironmentFailed, EpisodeFailed
from padless.parallel.ranks import Ranks
from padless.terminal import console

# Fewer episodes than this may be one bad task, as when a dataset of a mix has a single prompt in a step.
MIN_EPISODES_TO_STOP = 32


def failed_episode(example: Example, error: EpisodeFailed) -> Episode:
    """Return the record of a failed episode. It has no tokens, so no loss can count it."""
    completion = Completion(
        example, "", [], True, messages=error.messages or [], environment=error.handle, error=str(error)
    )
    images = take_images(error.images or {})
    return Episode((), np.zeros(0, np.float32), "failed", completion=completion, images=images)


@dataclass
class FailureLimit:
    """Enforces `env.max_failed` for one dataset, and prints the first error of each type."""

    cfg: EnvConfig
    _printed: set[str] = field(default_factory=set)

    def check(self, episodes: list[Episode], ranks: Ranks, streak: int, min_episodes: int) -> int:
        """Raise if too many of the episodes failed, and return the new `streak`. All ranks must call it.

        `streak` counts the episodes of the latest batches in a row that were over the limit. The run stops
        once that is `min_episodes`. Every rank has every episode's `end`, so all decide alike.
        """
        failed = [episode for episode in episodes if episode.end == "failed"]
        if not failed:
            return 0
        local = {n: str(e.completion.error) for n, e in enumerate(failed) if e.completion}
        errors = dict(sorted(item for rank_errors in ranks.gather(local) for item in rank_errors.items()))
        # An error's type is its text up to the exception's message: "run() in a.py failed: KeyError".
        by_type: dict[str, list[str]] = {}
        for n, error in errors.items():
            where = f"example {failed[n].index}" + (f" of {failed[n].source}" if failed[n].source else "")
            by_type.setdefault(": ".join(error.split(": ")[:2]), []).append(f"in {where}: {error}")

        share = len(failed) / len(episodes)
        streak = streak + len(episodes) if share > self.cfg.max_failed else 0
        if streak >= min_episodes:
            key, commonest = self.cfg.key("max_failed"), max(by_type.values(), key=len)
            raise EnvironmentFailed(
                f"{len(failed):,} of {len(episodes):,} episodes failed ({share:.0%}), which is over "
                f"{key}={self.cfg.max_failed:g}. The commonest error, {commonest[0]}\n"
                f"Fix its cause, or raise {key} to go on without such episodes."
            )
        for error_type, messages in by_type.items():
            if ranks.is_main and error_type not in self._printed:
                self._printed.add(error_type)
                message = f"Left out {len(messages):,} of {len(episodes):,} episodes, as {messages[0]}"
                console(stderr=True).print(message, soft_wrap=True)
        return streak
