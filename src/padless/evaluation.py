"""Held-out evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from padless.batch import Batch, Example
from padless.data import Examples
from padless.job import Job
from padless.learner import Learner
from padless.losses.sums import Mean, add_up
from padless.startup.rollouts import Rollouts

CHUNK = 256  # examples scored at a time, which bounds the [N, R] columns

Measure = Callable[[list[Example]], dict[str, Mean]]


def held_out(job: Job) -> list[Example]:
    """Under `eval_only`, data with no held-out part is itself what the user wants scored."""
    examples = job.data.eval or (job.data.train if job.cfg.eval_only else Examples())
    return [examples[index] for index in range(len(examples))[: job.cfg.eval.max_examples]]


def measured(examples: list[Example], measure: Measure) -> dict[str, float]:
    sums = add_up(measure(examples[start : start + CHUNK]) for start in range(0, len(examples), CHUNK))
    return {f"eval/{name}": float(mean) for name, mean in sums.items()}


def default_measure(job: Job, policy: Learner) -> Measure | None:
    """For a recipe that brings none. One that generates is measured by its rewards."""
    return (
        None if job.needs.rollouts else partial(pair_preference if job.needs.paired else reply_loss, policy)
    )


def pair_preference(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    """How often, and by how much, the chosen reply has the higher log-prob."""
    batch = Batch.of_examples(examples, paired=True)
    totals = policy.score(batch).where(batch.loss_mask, 0).sum(-1)  # [N]: chosen, rejected, ...
    margins = totals[0::2] - totals[1::2]
    return {"accuracy": Mean.of(margins > 1e-3), "margin": Mean.of(margins)}  # rounding breaks no tie


def reply_loss(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    batch = Batch.of_examples(examples)
    return {"loss": Mean.of(-policy.score(batch), batch.loss_mask)}


def generated(rollouts: Rollouts, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Metrics and samples. The draws are the same at every step, so that a change is the model's."""
    if not (examples := held_out(rollouts.job)):
        return {}, []
    cfg, generator, rewards = rollouts.job.cfg, rollouts.generator, rollouts.rewards
    rollout = generator.generate(examples, (cfg.seed, -1), cfg.eval.samples, cfg.eval.temperature)
    scored = rollouts.score(rollout, steps_done=step)
    full_marks = sum(max(weight, 0) for weight in rewards.weights.values())
    return scored.held_out_figures(full_marks), scored.samples_at(step)
