"""The environment and the rewards of one source or evaluation set."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple, replace
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from padless.batch import Completion, Example
from padless.chat import TranscriptFactory
from padless.chat.fields import normalise_name
from padless.config.sources import DataSource, errors_in_source
from padless.data import Examples
from padless.data.files import has_csv_files
from padless.envs import EnvironmentFailed, Environments
from padless.envs.context import RunContext
from padless.envs.tools import BrokenToolDetector
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from padless.rewards.combined import Rewards, load_rewards
from padless.rollout import Rollout
from padless.rollout.episode import EnvSpec
from padless.rollout.missing_scores import DroppedTaskCounter
from padless.rollout.scoring import RewardFailed, ScoredRollout, score_rollout
from padless.run.job import Job

ROWS_FOR_COLUMNS = 1000  # of each split, evenly spaced


class SourceTask:
    """`loaded` is common to a run's tasks, so that a model or a file that several use is loaded once."""

    def __init__(
        self, job: Job, part: DataSource, ranks: Ranks, loaded: dict[Any, Any], steps_done: Callable[[], int]
    ) -> None:
        self.job, self.part, self._ranks, self._loaded = job, part, ranks, loaded
        self._steps_done, self._failing_tools = (
            steps_done,
            BrokenToolDetector(part.env.key("max_failing_steps")),
        )
        self._scorer = ThreadPoolExecutor(1)  # other episodes decode while it waits for the rewards
        splits = job.data.sources.get(part.name), job.data.sets.get(part.name)
        self._splits: list[Examples] = list(filter(None, splits))
        self._max_prompt_length = job.room - job.needs.new_tokens  # as for a file's rows
        self._dropped_in_training, self._dropped_in_evaluation = (
            DroppedTaskCounter(
                len(examples or ()),
                part.data.max_dropped,
                self._max_prompt_length,
                part.data.key("max_dropped"),
            )
            for examples in (splits[0], job.evaluated.get(part.name))
        )

    @cached_property
    def rewards(self) -> Rewards:
        device, required = self._ranks.device, self.job.needs.from_rewards
        return load_rewards(
            self.part.reward, device, self._context, self._environments, required, self._loaded
        )

    @cached_property
    def agent(self) -> EnvSpec | None:
        if not (environments := self._environments):
            return None
        job, data, env = self.job, self.part.data, self.part.env
        return EnvSpec(
            environments,
            TranscriptFactory(
                job.chat, data, environments.tools, env.response_template, job.cfg.rollout.stop
            ),
            env.max_turns,
            job.room,
            score_instances=self._score_instances if self.rewards.reads_instances else None,
            scores_groups=self.rewards.reads_groups_of_instances,
            check_example=self._require_stored,
            max_prompt_length=self._max_prompt_length,
        )

    @property
    def is_loaded(self) -> bool:
        return "rewards" in vars(self)

    def score(self, rollout: Rollout, steps_done: int, held_out: bool) -> ScoredRollout:
        active, forfeit = self.part.env.active, self.job.cfg.rollout.forfeit
        with errors_in_source(self.part):
            if active:
                (self._dropped_in_evaluation if held_out else self._dropped_in_training).count(rollout.groups)
            scored = score_rollout(rollout, self.rewards, self._ranks, steps_done, active, forfeit, held_out)
        if tools := self._environments and self._environments.tools:  # so that the log can be SFT data
            return replace(scored, samples=[sample | {"tools": tools} for sample in scored.samples])
        return scored

    def check_tools(self, is_whole_run: bool) -> None:
        """Collective, after each step. Raises once a tool has been broken for too long."""
        if self.part.env.name != "tools" or not self._environments:
            return
        tallies = self._ranks.gather(self._environments.tool_call_counter.pop_counts())
        limit = self.part.env.max_failing_steps
        if problem := self._failing_tools.record_step(tallies, limit and (1 if is_whole_run else limit)):
            with errors_in_source(self.part):
                raise EnvironmentFailed(problem)

    def check_data(self) -> None:
        for examples in self._splits:
            self.rewards.check(examples[0])
            if self._environments:
                self._environments.check(examples[0])

    def close(self) -> None:
        for each in filter(None, map(vars(self).get, ("rewards", "_environments"))):
            each.close()
        self._scorer.shutdown(cancel_futures=True)

    @cached_property
    def _environments(self) -> Environments | None:
        if not (env := self.part.env).active:
            return None
        if (key := astuple(env)) not in self._loaded:
            self._loaded[key] = Environments(env, self._ranks.device.index, self._context)
        return self._loaded[key].for_data(self._context)

    def _score_instances(self, completions: list[Completion]) -> Future[None]:
        def score() -> None:
            with errors_in_source(self.part):
                try:
                    self.rewards.score_instances(completions, self._steps_done())
                except UserError as error:
                    raise RewardFailed(str(error)) from error

        return self._scorer.submit(score)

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
    def _context(self) -> RunContext:
        job, data = self.job, self.part.data
        columns = self._columns() if self.part.reward.functions or self.part.env.active else ()
        steps_an_epoch = len(job.sampler) if job.steps else 1
        is_table = any(map(has_csv_files, filter(None, (data.path, data.eval_path))))
        return RunContext(
            job.chat,
            columns,
            job.steps,
            steps_an_epoch,
            self._prompt_columns(),
            is_table,
            max_length=job.max_length,
            data=data,
            env=self.part.env,
        )

    def _prompt_columns(self) -> tuple[str, ...]:
        names = []
        for examples in self._splits:
            parts = examples.metadata["columns"]
            if name := parts.get("prompt") or parts.get("messages") or parts.get("text"):
                names += [name, normalise_name(name)]
        return tuple(dict.fromkeys(names))

    def _columns(self) -> tuple[str, ...]:
        rows = (
            examples[index].row
            for examples in self._splits
            for index in range(0, len(examples), ceil(len(examples) / ROWS_FOR_COLUMNS))
        )
        return tuple(dict.fromkeys(name for row in rows for name in row))
