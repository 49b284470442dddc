"""What a held-out figure depends on besides the weights. Figures compare only where that is the same."""

import hashlib
from dataclasses import asdict
from typing import Any

from padless.run.job import Job
from padless.worker.source import source_digest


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


def held_out_rows(job: Job) -> dict[str, str]:
    """Between runs, whatever their tokenizers: a digest of each set's rows, and under "" of `eval/*`'s."""
    digests = {
        name: _digest(sorted(examples.message_digests[: job.parts[name].max_examples].tolist()))
        for name, examples in job.evaluated.items()
    }
    pooled = [digest for name, digest in digests.items() if not job.parts[name].is_set] or digests.values()
    return digests | {"": _digest(sorted(pooled))}


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
