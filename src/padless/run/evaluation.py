"""Held-out evaluation."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from padless.batch import Batch, Example
from padless.learner import Learner
from padless.losses.objectives import TIE_MARGIN
from padless.losses.sums import Mean, sum_metrics
from padless.rollout import Rollout
from padless.run.job import Job
from padless.run.rollouts import RolloutManager
from padless.worker.imports import source_digest

CHUNK = 256  # examples scored at a time, which bounds the [N, R] columns

T = TypeVar("T")
ExamplesMetricFn = Callable[[list[Example]], dict[str, Mean]]
BatchMetricFn = Callable[[Batch], dict[str, Mean]]
Figures = dict[str, float]


@dataclass(frozen=True)
class RecipeMetrics:
    """A recipe's own figures."""

    of_examples: ExamplesMetricFn | None = None
    of_batch: BatchMetricFn | None = None  # the held-out replies, or the completions that evaluation drew

    def __bool__(self) -> bool:
        return bool(self.of_examples or self.of_batch)

    def __call__(self, job: Job, completions: dict[str, Rollout]) -> Figures:
        """`completions` has each set's."""
        sets = held_out_examples(job).items()
        return merge_set_metrics(
            job, {name: self._of_set(job, own, completions.get(name)) for name, own in sets}
        )

    def _of_set(self, job: Job, examples: list[Example], completions: Rollout | None) -> Figures:
        figures = compute_in_chunks(examples, self.of_examples) if self.of_examples else {}
        if not (of_batch := self.of_batch):
            return figures
        if job.needs.rollouts:
            return figures | compute_in_chunks(
                completions.groups if completions else [], lambda groups: of_batch(Batch.of(groups))
            )
        return figures | compute_in_chunks(
            examples, lambda some: of_batch(Batch.of_examples(some, job.needs.paired))
        )


@dataclass(frozen=True)
class HeldOutRollouts:
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    rollouts: dict[str, Rollout] = field(default_factory=dict)  # by set


def held_out_examples(job: Job) -> dict[str, list[Example]]:
    """The examples of each set that has any to evaluate."""
    sets = {
        name: [examples[index] for index in range(len(examples))[: job.parts[name].max_examples]]
        for name, examples in job.evaluated.items()
    }
    return {name: examples for name, examples in sets.items() if examples}


def merge_set_metrics(job: Job, figures: dict[str, Figures]) -> Figures:
    """From each set's `eval/<figure>`, its `eval/<set>/<figure>` and the run's `eval/<figure>`.

    The run's is a mean over the training data's held-out parts, or over the named sets if there are none.
    Each counts the same, so that runs with other weights compare.
    """
    pooled = [own for name, own in figures.items() if not job.parts[name].is_eval_set] or list(
        figures.values()
    )
    keys = dict.fromkeys(key for own in pooled for key in own)
    return {key: fmean(own[key] for own in pooled if key in own) for key in keys} | {
        key.replace("/", f"/{name}/", 1): value
        for name, own in figures.items()
        for key, value in own.items()
        if name
    }


def compute_in_chunks(examples: list[T], measure: Callable[[list[T]], dict[str, Mean]]) -> dict[str, float]:
    sums = sum_metrics(measure(examples[start : start + CHUNK]) for start in range(0, len(examples), CHUNK))
    return {f"eval/{name}": float(mean) for name, mean in sums.items()}


def default_metric_fn(job: Job, policy: Learner) -> ExamplesMetricFn | None:
    """For a recipe that brings none. One that generates is measured by its rewards."""
    if job.needs.paired:
        return partial(pair_preference, policy)
    return partial(reply_loss, policy) if job.needs.kind == "replies" and job.needs.can_generate else None


def pair_preference(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    """How often, and by how much, the chosen reply has the higher log-prob or score."""
    batch = Batch.of_examples(examples, paired=True)
    totals = policy.score(batch).where(batch.loss_mask, 0).sum(-1)  # [N]: chosen, rejected, ...
    margins = totals[0::2] - totals[1::2]
    return {"accuracy": Mean.of(margins > TIE_MARGIN), "margin": Mean.of(margins)}


def reply_loss(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    batch = Batch.of_examples(examples)
    return {"loss": Mean.of(-policy.score(batch), batch.loss_mask)}


def generate_held_out(rollouts: RolloutManager, step: int) -> HeldOutRollouts:
    """The draws are the same at every step, so that a change is the model's."""
    job, cfg = rollouts.job, rollouts.cfg
    if not (examples := [example for own in held_out_examples(job).values() for example in own]):
        return HeldOutRollouts()
    rollout = rollouts.evaluator.generate(examples, (cfg.seed, -1), cfg.eval.samples, cfg.eval.temperature)
    scored = rollouts.score(rollout, steps_done=step, held_out=True)
    figures = {name: {key: float(mean) for key, mean in own.metrics.items()} for name, own in scored.items()}
    samples = [sample for name, own in scored.items() for sample in own.samples_at(step, set=name)]
    return HeldOutRollouts(merge_set_metrics(job, figures), samples, rollout.by_source())


# MERGED: What a held-out figure depends on besides the weights. Figures compare only where that is the same.


def evaluation_digest(job: Job, sources: dict[str, Any]) -> str:
    """Within a run, whose resumes may change it. `sources` has the digests of the run's own code."""
    settings = {key: value for key, value in asdict(job.cfg.eval).items() if key not in ("every", "sets")}
    del settings["max_examples"]  # the number of rows that it leaves is counted below
    code = {name: digest for name, digest in sources.items() if name != "model"}
    sets = []
    for name, examples in job.evaluated.items():
        part = job.parts[name]
        sets.append([name, examples.fingerprint, len(examples.lengths[: part.max_examples])])
        if job.needs.rollouts:
            files = [source_digest(part.reward.path), part.env.built_in or source_digest(part.env.path)]
            sets.append([part.reward, part.env, files, job.max_length if part.env.active else None])
    return _digest(settings, code, sets)


def held_out_digests(job: Job) -> dict[str, str]:
    """Between runs, whatever their tokenizers: a digest of each set's rows, and under "" of `eval/*`'s."""
    digests = {
        name: _digest(sorted(examples.message_digests[: job.parts[name].max_examples].tolist()))
        for name, examples in job.evaluated.items()
    }
    pooled = [
        digest for name, digest in digests.items() if not job.parts[name].is_eval_set
    ] or digests.values()
    return digests | {"": _digest(sorted(pooled))}


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
