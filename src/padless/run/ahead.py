"""Starts the rollouts of later steps while this one trains."""

from collections.abc import Callable

from padless.config import EngineConfig
from padless.errors import UserError
from padless.rollout import Generator, Rollout
from padless.run.job import Job
from padless.run.step import Step


class RolloutPrefetcher:
    """A step takes at least one batch, so one that starts n batches early is at most n steps stale.

    Only `Step` counts batches. What was started and never trained on is no part of a checkpoint.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._started: dict[int, Callable[[], Rollout]] = {}  # by the sampler's number of the batch

    def rollout(self, generator: Generator, step: Step, last_step: int) -> Rollout:
        job, staleness = self._job, self._job.cfg.engine.max_staleness
        number, examples = step.next_to_play()
        if not staleness:
            return generator.generate(examples, step.key)
        if not step.has_own_examples:
            raise UserError(
                "With engine.max_staleness, a step's episodes begin before the recipe sees it, "
                "so the recipe cannot change step.examples."
            )
        # Without any that the recipe drew for itself.
        self._started = {each: collect for each, collect in self._started.items() if each >= number}
        for each in range(number, number + min(staleness, last_step - step.number) + 1):
            if each not in self._started:
                # The key of a step that draws no other batch.
                self._started[each] = generator.start(job.examples(each), (job.cfg.seed, each + 1, 1))
        return self._started.pop(number)()


def require_playing(step: Step, cfg: EngineConfig) -> None:
    if cfg.max_staleness and not step.has_played:
        raise UserError(
            "engine.max_staleness needs a recipe that takes its episodes from `run.rollout(step)`, as "
            "grpo.py does. `run.generator.generate` cannot run ahead."
        )


def why_off_policy(step: Step, cfg: EngineConfig, max_gap: float, metrics: dict[str, float]) -> str | None:
    """Of an update. On stale samples the gap holds the policy's own change too."""
    figures, gap = step.metrics(), metrics.get("logprob_gap", 0)
    if gap <= max_gap or figures.get("rollout/staleness", cfg.max_staleness):
        return None
    return (
        f"rollout/logprob_gap is {gap:.2g} in step {step.number}, so vLLM does not sample from the trainer's "
        f"model, and the update was not applied. Start it with `padless serve`. The limit is "
        f"engine.max_logprob_gap={max_gap:g}."
    )
