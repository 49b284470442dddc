"""All that a run needs to generate completions and score them."""

from collections.abc import Callable
from functools import cached_property

from padless.job import Job
from padless.parallel.ranks import Ranks
from padless.rewards import Rewards
from padless.rollout import Generator
from padless.rollout.engine import Engine
from padless.run.judge import checked_rewards, job_rewards


class Rollouts:
    """Each part is built when it is first needed. `engine` is called only once the models are there."""

    def __init__(self, job: Job, ranks: Ranks, engine: Callable[[], Engine]) -> None:
        self.job, self.ranks, self._engine = job, ranks, engine

    @cached_property
    def rewards(self) -> Rewards:
        return job_rewards(self.job, self.ranks.device)

    @cached_property
    def generator(self) -> Generator:
        return Generator(self._engine(), self.ranks, self.job.chat, self.job.cfg.rollout)

    def load(self) -> None:
        """Builds all that needs no weights, so that a mistake in it shows before they download."""
        _ = self.rewards

    def check_data(self) -> None:
        """Raises if the rows lack a column that is needed."""
        checked_rewards(self.job, self.rewards)

    def close(self) -> None:
        if "rewards" in vars(self):
            self.rewards.close()
