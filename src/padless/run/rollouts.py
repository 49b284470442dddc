"""All that a run needs to play episodes and score them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from padless.config.parts import naming
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from padless.rollout import Agent, Generator, Rollout
from padless.rollout.engine import Engine, RemoteEngine, Truncation
from padless.rollout.mixed import MixedRollout
from padless.run.job import Job
from padless.run.reasoning_limit import require_room_to_reason
from padless.run.task import Task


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
        self.tasks = {name: Task(job, part, ranks, loaded, steps_done) for name, part in job.parts.items()}

    @cached_property
    def generator(self) -> Generator:
        # A group's instances cannot leave their ranks for a reward that wants them together.
        whole = any(
            task.agent and task.rewards.sees_groups and task.rewards.reads_instances
            for task in self.tasks.values()
        )
        agents = self._agents(self.job.room)
        parts = self._engine(), self.ranks, self.job.chat, self.cfg.rollout
        return Generator(*parts, agents.get(""), not whole, agents, drawn=self.drawn)

    @cached_property
    def evaluator(self) -> Generator:
        """The generator under the `eval` section's settings."""
        job, cfg = self.job, self.cfg.eval
        return replace(
            self.generator,
            cfg=replace(self.cfg.rollout, max_new_tokens=job.eval_new_tokens),
            agents=self._agents(job.max_length),
            truncation=Truncation(cfg.top_k or 0, cfg.top_p or 1.0),
            drawn=None,
        )

    @property
    def is_loaded(self) -> bool:
        return all(task.is_loaded for task in self.tasks.values())

    def score(self, rollout: Rollout, steps_done: int, held_out: bool = False) -> MixedRollout:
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
        scored = {name: self.tasks[name].score(own, steps_done, held_out) for name, own in by_source.items()}
        return MixedRollout(rollout, scored)

    def check_tools(self, is_whole_run: bool = False) -> None:
        """Collective, after each step. A run that has no more steps to wait for `is_whole_run`."""
        for task in self.tasks.values():
            task.check_tools(is_whole_run)

    def load(self) -> None:
        """Builds all that needs no weights, so that a mistake in it shows before they download."""
        for task in self.tasks.values():
            with naming(task.part):
                _ = task.rewards, task.agent

    def check_data(self) -> None:
        """Raises if the rows lack a column that is needed."""
        for task in self.tasks.values():
            with naming(task.part):
                task.check_data()

    def close(self) -> None:
        for task in reversed(self.tasks.values()):  # a later one may run in an earlier one's worker
            task.close()

    def _agents(self, max_length: int) -> dict[str, Agent | None]:
        return {
            name: task.agent and replace(task.agent, max_length=max_length)
            for name, task in self.tasks.items()
        }
