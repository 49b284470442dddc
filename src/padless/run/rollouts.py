"""All that a run needs to play episodes and score them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from padless.batch import Batch, Sequence
from padless.config.sources import errors_in_source
from padless.engines.interface import Engine, RemoteEngine, SamplingFilter
from padless.errors import UserError
from padless.learner import Learner
from padless.logging.logger import Logger
from padless.model.identity import base_identity, identify_model
from padless.parallel.ranks import Ranks
from padless.rollout import Rollout
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator
from padless.rollout.scoring import ScoredRollout
from padless.run.guards import require_room_to_reason
from padless.run.job import Job
from padless.run.models import Models
from padless.run.step import Step
from padless.run.task import SourceTask


class RolloutManager:
    """Each part is built when it is first needed. `engine` is called only once the models are there."""

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        engine: Callable[[], Engine | RemoteEngine],
        steps_done: Callable[[], int] = lambda: 0,
        unset_keys: frozenset[str] = frozenset(),
    ) -> None:
        self._has_default_limit = "rollout.max_new_tokens" in unset_keys
        self.job, self.cfg, self.ranks, self._engine = job, job.cfg, ranks, engine
        self.drawn: Counter[tuple[int | str, ...]] = Counter()  # the generator's samples in this step
        loaded: dict[Any, Any] = {}
        self.tasks = {
            name: SourceTask(job, part, ranks, loaded, steps_done) for name, part in job.parts.items()
        }

    @cached_property
    def generator(self) -> RolloutGenerator:
        # A group's instances cannot leave their ranks for a reward that wants them together.
        whole = any(
            task.agent and task.rewards.sees_groups and task.rewards.reads_instances
            for task in self.tasks.values()
        )
        agents = self._agents(self.job.room)
        parts = self._engine(), self.ranks, self.job.chat, self.cfg.rollout
        return RolloutGenerator(*parts, agents, not whole, sample_counts=self.drawn)

    @cached_property
    def evaluator(self) -> RolloutGenerator:
        """The generator under the `eval` section's settings."""
        job, cfg = self.job, self.cfg.eval
        return replace(
            self.generator,
            cfg=replace(self.cfg.rollout, max_new_tokens=job.eval_new_tokens),
            env_specs=self._agents(job.max_length),
            sampling_filter=SamplingFilter(cfg.top_k or 0, cfg.top_p or 1.0),
            sample_counts=None,
        )

    @property
    def is_loaded(self) -> bool:
        return all(task.is_loaded for task in self.tasks.values())

    def score(self, rollout: Rollout, steps_done: int, held_out: bool = False) -> dict[str, ScoredRollout]:
        """Collective. Each source's episodes go to its own rewards."""
        by_source = rollout.by_source()
        if not by_source.keys() <= self.tasks.keys():
            raise UserError(
                "The recipe has made an example with no source, so no reward of the mix is its own. "
                "Make it with dataclasses.replace, or give it `source`."
            )
        has_default_limit = self._has_default_limit and not (held_out and self.cfg.eval.max_new_tokens)
        if has_default_limit and not steps_done and self.job.needs.from_rewards:
            require_room_to_reason(rollout, self.job.chat, self.cfg.rollout.max_new_tokens, self.ranks)
        return {name: self.tasks[name].score(own, steps_done, held_out) for name, own in by_source.items()}

    def check_tools(self, is_whole_run: bool = False) -> None:
        """Collective, after each step. A run that has no more steps to wait for `is_whole_run`."""
        for task in self.tasks.values():
            task.check_tools(is_whole_run)

    def load(self) -> None:
        """Builds all that needs no weights, so that a mistake in it shows before they download."""
        for task in self.tasks.values():
            with errors_in_source(task.part):
                _ = task.rewards, task.agent

    def check_data(self) -> None:
        """Raises if the rows lack a column that is needed."""
        for task in self.tasks.values():
            with errors_in_source(task.part):
                task.check_data()

    def close(self) -> None:
        for task in reversed(self.tasks.values()):  # a later one may run in an earlier one's worker
            task.close()

    def _agents(self, max_length: int) -> dict[str, EnvSpec | None]:
        return {
            name: task.agent and replace(task.agent, max_length=max_length)
            for name, task in self.tasks.items()
        }


# MERGED: Starts the rollouts of later steps while this one trains.


class RolloutPrefetcher:
    """A step takes at least one batch, so one that starts n batches early is at most n steps stale.

    Only `Step` counts batches. What was started and never trained on is no part of a checkpoint.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._started: dict[int, Callable[[], Rollout]] = {}  # by the sampler's number of the batch

    def rollout(self, generator: RolloutGenerator, step: Step, last_step: int) -> Rollout:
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


# MERGED: Connects a run to its vLLM servers, if it has any.


@contextmanager
def connect_to_vllm(
    job: Job, models: Models, logger: Logger, steps_done: Callable[[], int]
) -> Iterator[None]:
    """Collective. The policy must still be the starting model, which is what a new server holds."""
    if not job.cfg.engine.is_remote:
        yield
        return
    # They import aiohttp, which no other run needs.
    from padless.engines.vllm.checks import ServerRequirements
    from padless.engines.vllm.engine import VllmEngine

    cfg, policy, record = job.cfg, models.policy, identify_model(job.cfg.model)
    base = base_identity(record)
    vocabulary = len(policy.weights.module.model.get_input_embeddings().weight)
    expected = ServerRequirements.from_model(
        base, job.longest_generated, job.chat, cfg.rollout.stop, vocabulary
    )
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
