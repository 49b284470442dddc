"""Measures the loaded data for `config.defaults.fit_defaults`."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from padless.config.defaults import fit_defaults
from padless.data import MixSampler
from padless.run.invocation import Invocation
from padless.run.job import Job, build_sampler

ROWS_TO_COUNT = 10_000  # of each source


def fit_defaults_to_data(job: Job, launch: Invocation) -> Job:
    """Fit the unset defaults to the job's data, and return the job with a sampler for its new batch size."""
    cfg, batch_size = job.cfg, job.cfg.train.batch_size
    num_rows = None if cfg.eval_only else job.sampler.size
    count_labels = partial(_label_frequencies, job) if job.needs.kind == "labelled" else None
    job.data.notes.extend(fit_defaults(cfg, launch.config, launch.unset_keys, num_rows, count_labels))
    if cfg.train.batch_size == batch_size:
        return job
    return replace(job, sampler=build_sampler(cfg.sampler, job.parts, job.data, cfg.train.batch_size))


def _label_frequencies(job: Job) -> tuple[float, float]:
    """Return how many true and how many false labels a drawn row has, on average."""
    good = bad = 0.0
    for name, examples in job.data.sources.items():
        rows = np.random.default_rng(0).permutation(len(examples))[:ROWS_TO_COUNT].tolist()
        counts = Counter(label for row in rows for label in examples[row].row["labels"])
        share = job.sampler.shares[name] if isinstance(job.sampler, MixSampler) else 1
        good += share * counts[True] / len(rows)
        bad += share * counts[False] / len(rows)
    return good, bad
