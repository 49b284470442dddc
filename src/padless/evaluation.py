"""Held-out evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from padless.batch import Batch, Example
from padless.data import Examples
from padless.job import Job
from padless.learner import Learner
from padless.losses.sums import Mean, add_up
from padless.rollout import Rollout
from padless.startup.rollouts import Rollouts

CHUNK = 256  # examples scored at a time, which bounds the [N, R] columns

T = TypeVar("T")
Measure = Callable[[list[Example]], dict[str, Mean]]
BatchMeasure = Callable[[Batch], dict[str, Mean]]


@dataclass(frozen=True)
class Measures:
    """A recipe's own figures."""

    of_examples: Measure | None = None
    of_batch: BatchMeasure | None = None  # the held-out replies, or the completions that evaluation drew

    def __bool__(self) -> bool:
        return bool(self.of_examples or self.of_batch)

    def __call__(self, job: Job, completions: Rollout | None) -> dict[str, float]:
        examples = held_out(job)
        figures = measured(examples, self.of_examples) if self.of_examples else {}
        if not (of_batch := self.of_batch):
            return figures
        if job.needs.rollouts:
            return figures | measured(
                completions.groups if completions else [], lambda groups: of_batch(Batch.of(groups))
            )
        return figures | measured(examples, lambda some: of_batch(Batch.of_examples(some, job.needs.paired)))


@dataclass(frozen=True)
class Generated:
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    rollout: Rollout | None = None


def held_out(job: Job) -> list[Example]:
    """Under `eval_only`, data with no held-out part is itself what the user wants scored."""
    examples = job.data.eval or (job.data.train if job.cfg.eval_only else Examples())
    return [examples[index] for index in range(len(examples))[: job.cfg.eval.max_examples]]


def measured(examples: list[T], measure: Callable[[list[T]], dict[str, Mean]]) -> dict[str, float]:
    sums = add_up(measure(examples[start : start + CHUNK]) for start in range(0, len(examples), CHUNK))
    return {f"eval/{name}": float(mean) for name, mean in sums.items()}


def default_measure(job: Job, policy: Learner) -> Measure | None:
    """For a recipe that brings none. One that generates is measured by its rewards."""
    if job.needs.paired:
        return partial(pair_preference, policy)
    return partial(reply_loss, policy) if job.needs.kind == "replies" and job.needs.can_generate else None


def pair_preference(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    """How often, and by how much, the chosen reply has the higher log-prob or score."""
    batch = Batch.of_examples(examples, paired=True)
    totals = policy.score(batch).where(batch.loss_mask, 0).sum(-1)  # [N]: chosen, rejected, ...
    margins = totals[0::2] - totals[1::2]
    return {"accuracy": Mean.of(margins > 1e-3), "margin": Mean.of(margins)}  # rounding breaks no tie


def reply_loss(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    batch = Batch.of_examples(examples)
    return {"loss": Mean.of(-policy.score(batch), batch.loss_mask)}


def generated(rollouts: Rollouts, step: int) -> Generated:
    """The draws are the same at every step, so that a change is the model's."""
    if not (examples := held_out(rollouts.job)):
        return Generated()
    cfg, generator, rewards = rollouts.job.cfg, rollouts.evaluator, rollouts.rewards
    rollout = generator.generate(examples, (cfg.seed, -1), cfg.eval.samples, cfg.eval.temperature)
    scored = rollouts.score(rollout, steps_done=step)
    full_marks = sum(max(weight, 0) for weight in rewards.weights.values())
    return Generated(scored.held_out_figures(full_marks), scored.samples_at(step), rollout)
