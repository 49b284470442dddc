"""Evaluation on held-out data: the rewards of sampled completions, and a recipe's own metrics.

It also hashes the evaluation's settings and data, to tell which results can be compared.
"""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from padless.batch import Batch, Example
from padless.errors import UserError
from padless.learner import Learner
from padless.logging.thumbnails import describe_images
from padless.losses.objectives import TIE_MARGIN
from padless.losses.reduction import Mean, sum_metrics
from padless.rollout import Rollout
from padless.run.job import Job
from padless.run.rollouts import RolloutManager
from padless.worker.imports import source_digest

CHUNK_SIZE = 256  # examples scored at a time, which bounds the size of the [N, R] tensors

T = TypeVar("T")
Metrics = dict[str, float]
ExamplesMetricFn = Callable[[list[Example]], dict[str, Mean]]
BatchMetricFn = Callable[[Batch], dict[str, Mean]]


@dataclass(frozen=True)
class HeldOutRollouts:
    """The completions sampled for one evaluation, with their reward metrics and their log records."""

    metrics: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    rollouts: dict[str, Rollout] = field(default_factory=dict)  # by evaluation set


def held_out_examples(job: Job) -> dict[str, list[Example]]:
    """Return up to `eval.max_examples` examples of each non-empty evaluation set, by the set's name."""
    sets = {
        name: [examples[index] for index in range(len(examples))[: job.data_sources[name].max_examples]]
        for name, examples in job.eval_sets.items()
    }
    return {name: examples for name, examples in sets.items() if examples}


def require_held_out_data(job: Job, generates: bool) -> None:
    """Raise if `eval_only` or `checkpoint.best` lacks held-out data, or `engine=vllm` would be unused."""
    cfg = job.cfg
    if cfg.eval_only and not held_out_examples(job):
        raise UserError("eval_only=true has nothing to score with eval.max_examples=0.")
    if cfg.engine.is_remote and not generates:
        raise UserError(
            "engine=vllm has nothing to generate, because this evaluation has no reward. Set a reward, or "
            "use engine=local."
        )
    if cfg.checkpoint.best and not cfg.eval_only and not held_out_examples(job):
        raise UserError(
            "checkpoint.best needs held-out data: data.eval_path, data.eval_fraction or eval.sets."
        )


def generate_held_out(manager: RolloutManager, step: int) -> HeldOutRollouts:
    """Sample and score completions of the held-out prompts.

    The random seed is the same at every step, so any change in the metrics comes from the model.
    """
    job, cfg = manager.job, manager.cfg
    examples = [example for examples in held_out_examples(job).values() for example in examples]
    if not examples:
        return HeldOutRollouts()
    rollout = manager.eval_generator.generate(
        examples, (cfg.seed, -1), cfg.eval.samples, cfg.eval.temperature
    )
    metrics, samples = {}, []
    for name, scored in manager.score(rollout, steps_done=step, held_out=True).items():
        metrics[name] = {key: float(mean) for key, mean in scored.metrics.items()}
        samples += describe_images(scored.samples_at(step, set=name), job.chat.images.store)
    return HeldOutRollouts(merge_set_metrics(job, metrics), samples, rollout.by_source())


def compute_recipe_metrics(
    job: Job,
    evaluate: ExamplesMetricFn | None,
    evaluate_batch: BatchMetricFn | None,
    rollouts: dict[str, Rollout],
) -> Metrics:
    """Call a recipe's evaluation functions on each evaluation set, and return the merged metrics.

    `rollouts` has the completions that were sampled for each set.
    """
    metrics_by_set = {}
    for name, examples in held_out_examples(job).items():
        metrics = compute_in_chunks(examples, evaluate) if evaluate else {}
        if evaluate_batch and job.spec.has_rollouts:
            groups = rollouts[name].groups if name in rollouts else []
            metrics |= compute_in_chunks(groups, lambda chunk: evaluate_batch(Batch.of(chunk)))
        elif evaluate_batch:
            metrics |= compute_in_chunks(
                examples, lambda chunk: evaluate_batch(Batch.of_examples(chunk, job.spec.paired))
            )
        metrics_by_set[name] = metrics
    return merge_set_metrics(job, metrics_by_set)


def compute_in_chunks(items: list[T], metric_fn: Callable[[list[T]], dict[str, Mean]]) -> Metrics:
    """Call `metric_fn` on a chunk of items at a time, and return the overall means as `eval/<name>`."""
    chunks = (items[start : start + CHUNK_SIZE] for start in range(0, len(items), CHUNK_SIZE))
    return {f"eval/{name}": float(mean) for name, mean in sum_metrics(map(metric_fn, chunks)).items()}


def merge_set_metrics(job: Job, metrics_by_set: dict[str, Metrics]) -> Metrics:
    """Return each evaluation set's metrics as `eval/<set>/<metric>`, and their mean as `eval/<metric>`.

    The mean ignores the datasets' sampling weights, so that runs with different weights can be compared.
    """
    pooled = _pooled(job, metrics_by_set)
    keys = dict.fromkeys(key for metrics in pooled for key in metrics)
    merged = {key: fmean(metrics[key] for metrics in pooled if key in metrics) for key in keys}
    for name, metrics in metrics_by_set.items():
        if name:
            merged |= {key.replace("/", f"/{name}/", 1): value for key, value in metrics.items()}
    return merged


def _pooled(job: Job, by_set: dict[str, T]) -> list[T]:
    """Return the values in `by_set` of the evaluation sets that `eval/<metric>` averages over.

    That average is over the held-out splits of the training datasets or, if there are none, over all
    evaluation sets.
    """
    splits = [value for name, value in by_set.items() if not job.data_sources[name].is_eval_set]
    return splits or list(by_set.values())


def default_metric_fn(job: Job, policy: Learner) -> ExamplesMetricFn | None:
    """Return the default evaluation: accuracy on preference pairs, loss on replies, and otherwise None."""
    if job.spec.paired:
        return partial(_preference_metrics, policy)
    if job.spec.kind == "replies" and job.spec.can_generate:
        return partial(_reply_loss, policy)
    return None


def _preference_metrics(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    """Return how often, and by how much, the chosen reply has the higher log-prob or score."""
    batch = Batch.of_examples(examples, paired=True)
    totals = policy.score(batch).where(batch.loss_mask, 0).sum(-1)  # [N]: chosen, rejected, ...
    margins = totals[0::2] - totals[1::2]
    return {"accuracy": Mean.of(margins > TIE_MARGIN), "margin": Mean.of(margins)}


def _reply_loss(policy: Learner, examples: list[Example]) -> dict[str, Mean]:
    batch = Batch.of_examples(examples)
    return {"loss": Mean.of(-policy.score(batch), batch.loss_mask)}


def evaluation_digest(job: Job, source_digests: dict[str, Any]) -> str:
    """Hash all that held-out metrics depend on besides the weights: settings, data, rewards and code.

    A resume may change any of them, and only metrics with the same digest are compared.
    """
    # `max_examples` matters only through the number of rows that are evaluated, which is hashed below.
    ignored = ("every", "sets", "max_examples")
    settings = {key: value for key, value in asdict(job.cfg.eval).items() if key not in ignored}
    code = {name: digest for name, digest in source_digests.items() if name != "model"}
    sets = []
    for name, examples in job.eval_sets.items():
        source = job.data_sources[name]
        sets.append([name, examples.fingerprint, len(examples.lengths[: source.max_examples])])
        if job.spec.has_rollouts:
            files = [source_digest(source.reward.path), source.env.built_in or source_digest(source.env.path)]
            sets.append([source.reward, source.env, files, job.max_length if source.env.active else None])
    return _digest(settings, code, sets)


def held_out_digests(job: Job) -> dict[str, str]:
    """Hash each evaluation set's rows as text, so a report can tell whether two runs scored the same rows.

    The entry named "" is a joint hash of the sets that `eval/<metric>` averages over.
    """
    digests = {
        name: _digest(sorted(examples.message_digests[: job.data_sources[name].max_examples].tolist()))
        for name, examples in job.eval_sets.items()
    }
    return digests | {"": _digest(sorted(_pooled(job, digests)))}


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
