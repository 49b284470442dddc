"""Connects a run to its vLLM servers, if it has any."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from padless.batch import Batch, Sequence
from padless.learner import Learner
from padless.logging.logger import Logger
from padless.model.identity import base_of, identify
from padless.run.job import Job
from padless.run.models import Models


@contextmanager
def connected(job: Job, models: Models, logger: Logger, steps_done: Callable[[], int]) -> Iterator[None]:
    """Collective. The policy must still be the starting model, which is what a new server holds."""
    if not job.cfg.engine.is_remote:
        yield
        return
    # They import aiohttp, which no other run needs.
    from padless.rollout.vllm.checks import Expectations
    from padless.rollout.vllm.engine import VllmEngine

    cfg, policy, record = job.cfg, models.policy, identify(job.cfg.model)
    base = base_of(record)
    vocabulary = len(policy.weights.module.model.get_input_embeddings().weight)
    expected = Expectations.of(base, job.longest_generated, job.chat, cfg.rollout.stop, vocabulary)
    score = partial(probe_logprobs, policy, expected.probe)
    # Named after the run, so that a resume removes what a killed run left, and no other run's.
    run = logger.info.folder.resolve()
    name = f"weights_for_vllm_{hashlib.sha256(bytes(run)).hexdigest()[:8]}"
    folder = Path(cfg.engine.folder or run).expanduser().resolve() / name
    with closing(VllmEngine(cfg, policy.weights, expected, score, steps_done, folder)) as engine:
        engine.connect(can_hold_start=base is record and not cfg.model.quantize, say=logger.console.say)
        if engine.why_no_adapter:
            models.checks.refused["sending an adapter"] = engine.why_no_adapter
        models.servers = engine
        yield


def probe_logprobs(policy: Learner, ids: list[int]) -> list[float]:
    """At temperature 1, as vLLM scores a prompt."""
    module = policy.weights.module
    temperature, module.temperature = module.temperature, 1.0
    try:
        return policy.score(Batch.of([[Sequence(np.array(ids, np.int32), 1)]]))[0].tolist()
    finally:
        module.temperature = temperature
