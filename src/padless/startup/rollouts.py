"""All that a run needs to play episodes and score them."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import ceil

import numpy as np

from padless.batch import Example
from padless.data import Examples, Transcripts
from padless.data.rows import plain_name
from padless.envs import Environments
from padless.errors import UserError
from padless.job import Job
from padless.parallel.ranks import Ranks
from padless.rewards import Context, Rewards, load_rewards
from padless.rollout import Agent, Generator, Rollout
from padless.rollout.engine import Engine, RemoteEngine, Truncation
from padless.rollout.scoring import ScoredRollout

ROWS_FOR_COLUMNS = 1000  # of each split, evenly spaced


class Rollouts:
    """Each part is built when it is first needed. `engine` is called only once the models are there."""

    def __init__(self, job: Job, ranks: Ranks, engine: Callable[[], Engine | RemoteEngine]) -> None:
        self.job, self.cfg, self.ranks, self._engine = job, job.cfg, ranks, engine
        self._splits: list[Examples] = list(filter(None, (job.data.train, job.data.eval)))

    @cached_property
    def rewards(self) -> Rewards:
        required = self.job.needs.from_rewards
        return load_rewards(self.cfg.reward, self.ranks.device, self._context, self._environments, required)

    @cached_property
    def generator(self) -> Generator:
        # A group's instances cannot leave their ranks for a reward that wants them together.
        whole = bool(self._agent and self.rewards.sees_groups and self.rewards.reads_instances)
        return Generator(self._engine(), self.ranks, self.job.chat, self.cfg.rollout, self._agent, not whole)

    @cached_property
    def evaluator(self) -> Generator:
        """The generator under the `eval` section's settings."""
        job, cfg = self.job, self.cfg.eval
        return replace(
            self.generator,
            cfg=replace(self.cfg.rollout, max_new_tokens=job.eval_new_tokens),
            agent=self._agent and replace(self._agent, max_length=job.max_length),
            truncation=Truncation(cfg.top_k or 0, cfg.top_p or 1.0),
        )

    @property
    def is_loaded(self) -> bool:
        return "rewards" in vars(self)

    def score(self, rollout: Rollout, steps_done: int) -> ScoredRollout:
        scored = ScoredRollout.of(rollout, self.rewards, self.ranks, steps_done, self.cfg.env.active)
        if self._environments:
            # The recipe still holds this rollout while it plays the next, and an instance may hold a sandbox.
            handles = (each.completion.environment for each in rollout.episodes if each.completion)
            self._environments.release(handle for handle in handles if handle is not None)
        return scored

    def load(self) -> None:
        """Builds all that needs no weights, so that a mistake in it shows before they download."""
        _ = self.rewards, self._agent

    def check_data(self) -> None:
        """Raises if the rows lack a column that is needed."""
        for examples in self._splits:
            self.rewards.check(examples[0])
            if self._environments:
                self._environments.check(examples[0])

    def close(self) -> None:
        for part in filter(None, map(vars(self).get, ("rewards", "_environments"))):
            part.close()

    @cached_property
    def _environments(self) -> Environments | None:
        env = self.cfg.env
        return Environments(env, self.ranks.device.index, self._context) if env.active else None

    @cached_property
    def _agent(self) -> Agent | None:
        if not (environments := self._environments):
            return None
        job, cfg = self.job, self.cfg
        return Agent(
            environments,
            Transcripts(job.chat, cfg.data, environments.tools, cfg.env.response_template, cfg.rollout.stop),
            cfg.env.max_turns,
            job.room,
            keeps_instances=self.rewards.reads_instances,
            check=self._require_stored,
        )

    def _require_stored(self, example: Example) -> None:
        """An episode starts from the row's messages, so other tokens would be ignored."""
        stored = (split[example.index] for split in self._splits if 0 <= example.index < len(split))
        if not any(
            each.prompt == example.prompt
            and np.array_equal(each.sequences[0].tokens, example.sequences[0].tokens)
            for each in stored
        ):
            raise UserError(
                "The recipe has changed an example's prompt, and with an environment, generate takes prompts "
                "only as the data has them. Add to a prompt in the environment's reset."
            )

    @cached_property
    def _context(self) -> Context:
        job, data = self.job, self.cfg.data
        columns = self._columns() if self.cfg.reward.functions or self.cfg.env.active else ()
        steps_an_epoch = len(job.sampler) if job.steps else 1
        is_table = bool(re.search(r"\.[ct]sv\b", f"{data.path} {data.eval_path}", re.IGNORECASE))
        return Context(job.chat, columns, job.steps, steps_an_epoch, self._prompt_columns(), is_table)

    def _prompt_columns(self) -> tuple[str, ...]:
        names = []
        for examples in self._splits:
            parts = examples.facts["columns"]
            if name := parts.get("prompt") or parts.get("messages") or parts.get("text"):
                names += [name, plain_name(name)]
        return tuple(dict.fromkeys(names))

    def _columns(self) -> tuple[str, ...]:
        rows = (
            examples[index].row
            for examples in self._splits
            for index in range(0, len(examples), ceil(len(examples) / ROWS_FOR_COLUMNS))
        )
        return tuple(dict.fromkeys(name for row in rows for name in row))
