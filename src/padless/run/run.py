"""What a recipe is handed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isnan

from torch import Tensor

from padless.config import RunConfig
from padless.learner import Learner
from padless.logging.logger import Logger
from padless.parallel.ranks import Ranks
from padless.rollout import Rollout
from padless.rollout.generator import RolloutGenerator
from padless.rollout.missing_scores import drop_missing
from padless.rollout.scoring import merge_sources
from padless.run.cached_scores import CachedScores
from padless.run.evaluation import BatchMetricFn, ExamplesMetricFn, RecipeMetrics
from padless.run.job import Job
from padless.run.models import Models
from padless.run.rollouts import RolloutManager, RolloutPrefetcher
from padless.run.state import TrainState
from padless.run.step import Step


@dataclass
class Run:
    job: Job
    ranks: Ranks
    logger: Logger
    models: Models
    rollouts: RolloutManager
    progress: TrainState
    loop: Callable[[RecipeMetrics], Iterator[Step]]

    @property
    def cfg(self) -> RunConfig:
        return self.job.cfg

    @property
    def last_step(self) -> int:
        return self.progress.last_step(self.job)

    @property
    def policy(self) -> Learner:
        """The model that the recipe trains, even if that is a reward model."""
        return self.models.policy

    @property
    def generator(self) -> RolloutGenerator:
        return self.rollouts.generator

    def rollout(self, step: Step) -> Rollout:
        """The episodes of `step.examples`. Each further call in the step plays the sampler's next batch.

        Under `engine.max_staleness`, they began up to so many steps ago.
        """
        return self._ahead.rollout(self.generator, step, self.last_step)

    def reward(self, step: Step, rollout: Rollout) -> Tensor:
        """`[groups, samples]`. The rollout's metrics and samples go to the log.

        An episode without a score has NaN. `rollout.loss_mask` and `step.updates` then leave it out, unless
        the recipe only logs its rewards.
        """
        scored = merge_sources(rollout, self.rollouts.score(rollout, steps_done=step.number - 1))
        if self.job.needs.from_rewards:
            for episode, total in zip(rollout.episodes, scored.totals):
                episode.unscored = isnan(total)
        step.log(scored.metrics)
        step.samples += scored.samples_at(step.number)
        step.rewards += drop_missing(scored.totals)
        return scored.rewards

    def remembered(self, name: str, frozen: Learner) -> CachedScores:
        """A frozen model that scores each example once in the run. Checkpoints store its scores by `name`."""
        return CachedScores(frozen, self.progress.remembered.setdefault(name, {}))

    def steps(
        self, evaluate: ExamplesMetricFn | None = None, evaluate_batch: BatchMetricFn | None = None
    ) -> Iterator[Step]:
        """Yields the steps that are left. Evaluates, logs and saves between them.

        `evaluate` measures some held-out examples. Without it, replies are scored by their loss, and pairs by
        which side is likelier. Prompts are always scored by reward. `evaluate_batch` measures the held-out
        replies as a batch, or in a recipe that generates, the completions that evaluation has drawn.
        """
        return self.loop(RecipeMetrics(evaluate, evaluate_batch))

    @cached_property
    def _ahead(self) -> RolloutPrefetcher:
        return RolloutPrefetcher(self.job)
