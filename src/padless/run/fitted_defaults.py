"""Defaults that depend on the rows, and so are settled once the data has loaded.

They are changed in place, since the recipe holds the same sections, and in the stored config, which a resume
goes by.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from padless.config import KTOLossConfig
from padless.data import MixSampler
from padless.run.invocation import Invocation
from padless.run.job import Job, build_sampler

FEWEST_STEPS = 20  # that an epoch should have, if smaller batches can give them
SMALLEST_BATCH = 8
MAX_IMBALANCE = 2  # KTO's weights stay equal until one label is more than this many times as frequent
ROWS_TO_COUNT = 10_000  # of each source


def with_fitted_defaults(job: Job, launch: Invocation) -> Job:
    balance_kto_weights(job, launch)
    return _with_fitting_batch_size(job, launch)


def balance_kto_weights(job: Job, launch: Invocation) -> None:
    """Raises the rarer label's weight until weight x count is equal, as the paper advises."""
    loss = getattr(job.cfg, "loss", None)
    are_unset = {"loss.desirable_weight", "loss.undesirable_weight"} <= launch.unset_keys
    if not (are_unset and isinstance(loss, KTOLossConfig) and job.needs.kind == "labelled"):
        return
    good, bad = _label_frequencies(job)
    if min(good, bad) and (ratio := round(max(good, bad) / min(good, bad), 1)) > MAX_IMBALANCE:
        key = "desirable_weight" if good < bad else "undesirable_weight"
        setattr(loss, key, ratio)
        launch.config["loss"][key] = ratio
        job.data.notes.append(f"{good / (good + bad):.0%} of the labels are true, so loss.{key} is {ratio:g}")


def _label_frequencies(job: Job) -> tuple[float, float]:
    """How many true and how many false labels a drawn row has, on average."""
    good = bad = 0.0
    for name, examples in job.data.sources.items():
        rows = np.random.default_rng(0).permutation(len(examples))[:ROWS_TO_COUNT].tolist()
        counts = Counter(label for row in rows for label in examples[row].row["labels"])
        share = job.sampler.shares[name] if isinstance(job.sampler, MixSampler) else 1
        good, bad = good + share * counts[True] / len(rows), bad + share * counts[False] / len(rows)
    return good, bad


def _with_fitting_batch_size(job: Job, launch: Invocation) -> Job:
    """Halves it where an epoch would be over in a few steps. More epochs must give more steps, not larger."""
    train = job.cfg.train
    if "train.batch_size" not in launch.unset_keys or train.max_steps is not None:
        return job
    size = train.batch_size
    while size // 2 >= max(SMALLEST_BATCH, train.minibatches) and job.sampler.size < FEWEST_STEPS * size:
        size //= 2
    if size == train.batch_size:
        return job
    job.data.notes.append(f"the default train.batch_size is {size} on so few rows, not {train.batch_size}")
    train.batch_size = launch.config["train"]["batch_size"] = size
    return replace(job, sampler=build_sampler(job.cfg.sampler, job.parts, job.data, size))
