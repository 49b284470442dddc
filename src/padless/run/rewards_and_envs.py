"""Loads and runs the reward functions and the environment of each dataset and evaluation set."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from functools import cache, cached_property
from math import ceil
from typing import Any

import numpy as np

from padless.batch import Completion, Example
from padless.chat.agent_transcript import AgentTranscriptFactory
from padless.chat.fields import normalise_name
from padless.chat.transcript import TranscriptFactory
from padless.config.loss import PPOLossConfig
from padless.config.sources import DataSource, errors_in_source
from padless.data.examples import Examples
from padless.data.files import has_csv_files
from padless.envs.environments import EnvironmentFailed, Environments
from padless.envs.run_context import RunContext
from padless.envs.tools import BrokenToolDetector
from padless.errors import UserError
from padless.logging.logger import Logger
from padless.parallel.ranks import Ranks
from padless.rewards.combined import Rewards, load_rewards
from padless.rollout import Rollout
from padless.rollout.episode import EnvSpec, EpisodeCoroutine
from padless.rollout.missing_scores import DroppedTaskCounter
from padless.rollout.scoring import RewardFailed, ScoredRollout, score_rollout
from padless.run.job import Job
from padless.run.state import TrainState
from padless.terminal import console, printable

ROWS_FOR_COLUMN_NAMES = 1000  # read from each split, evenly spaced


class RewardsAndEnv:
    """The reward functions and the environment of one dataset or evaluation set, loaded on first use.

    `loaded` is a cache that all datasets of a run share, so a reward model or a Python file that several of
    them use is loaded once.
    """

    def __init__(
        self, job: Job, source: DataSource, ranks: Ranks, state: TrainState, loaded: dict[Any, Any]
    ) -> None:
        self.job, self.source, self._ranks, self._state, self._loaded = job, source, ranks, state, loaded
        self._resources = ExitStack()
        # A thread waits for the rewards of finished episodes, so that the other episodes keep decoding.
        self._scoring_thread = ThreadPoolExecutor(1)
        self._resources.callback(self._scoring_thread.shutdown, cancel_futures=True)
        self._broken_tools = BrokenToolDetector(source.env.key("max_failing_steps"))

        self._max_prompt_length = job.train_max_length - job.max_new_tokens
        max_dropped, key = source.data.max_dropped, source.data.key("max_dropped")
        self._dropped_in_training, self._dropped_in_evaluation = (
            DroppedTaskCounter(len(examples or ()), max_dropped, self._max_prompt_length, key)
            for examples in (job.data.sources.get(source.name), job.eval_sets.get(source.name))
        )

    @property
    def _splits(self) -> list[Examples]:
        data, name = self.job.data, self.source.name
        return [split for split in (data.sources.get(name), data.sets.get(name)) if split]

    @cached_property
    def rewards(self) -> Rewards:
        device, is_required = self._ranks.device, self.job.spec.needs_reward
        rewards = load_rewards(
            self.source.reward, device, self._context, self._environments, is_required, self._loaded
        )
        self._resources.callback(rewards.close)
        return rewards

    @cached_property
    def env_spec(self) -> EnvSpec | None:
        """The environment and limits for this dataset's episodes, or None if it has no environment."""
        if not self._environments:
            return None
        job, env = self.job, self.source.env
        transcripts = TranscriptFactory(
            job.chat,
            self.source.data,
            self._environments.tools,
            env.response_template,
            job.cfg.rollout.stop,
            env.key("response_template"),
        )
        return EnvSpec(
            self._environments,
            transcripts,
            env.max_turns,
            job.train_max_length,
            score_instances=self._score_instances if self.rewards.reads_instances else None,
            scores_groups=self.rewards.reads_groups_of_instances,
            check_example=self._require_unchanged_prompt,
            max_prompt_length=self._max_prompt_length,
            run_agent=self._connect_agent(transcripts) if self._environments.is_agent else None,
        )

    @property
    def is_loaded(self) -> bool:
        return "rewards" in vars(self)

    def load(self) -> None:
        """Load the rewards and the environment now, so that a mistake in them shows early."""
        with errors_in_source(self.source):
            _ = self.rewards, self.env_spec

    def check_columns(self) -> None:
        """Raise if the data lacks a column that a reward or the environment needs."""
        with errors_in_source(self.source):
            for examples in self._splits:
                self.rewards.check(examples[0])
                if self._environments:
                    self._environments.check(examples[0])

    def score(self, rollout: Rollout, steps_done: int, held_out: bool) -> ScoredRollout:
        """Compute the rewards of a batch of episodes on this dataset's examples. All ranks must call it."""
        has_env, forfeit = self.source.env.active, self.job.cfg.rollout.forfeit
        discount = self.job.cfg.turn_discount
        with errors_in_source(self.source):
            if has_env:
                dropped = self._dropped_in_evaluation if held_out else self._dropped_in_training
                dropped.count(rollout.groups)
            scored = score_rollout(
                rollout, self.rewards, self._ranks, steps_done, has_env, forfeit, held_out, discount
            )
        if self._environments and (tools := self._environments.tools):
            # With the tools' schemas in it, samples.jsonl can be used as SFT data.
            return replace(scored, samples=[sample | {"tools": tools} for sample in scored.samples])
        return scored

    def check_tools(self, is_only_step: bool) -> None:
        """Raise if a tool has failed for `env.max_failing_steps` steps. All ranks call it after each step."""
        if self.source.env.name != "tools" or not self._environments:
            return
        counts = self._ranks.gather(self._environments.tool_call_counter.pop_counts())
        limit = self.source.env.max_failing_steps
        if limit and is_only_step:
            limit = 1
        if problem := self._broken_tools.record_step(counts, limit):
            with errors_in_source(self.source):
                raise EnvironmentFailed(problem)

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _environments(self) -> Environments | None:
        env = self.source.env
        if not env.active:
            return None
        key = astuple(env)
        if key not in self._loaded:
            self._loaded[key] = Environments(env, self._ranks.device.index, self._context)
        environments: Environments = self._loaded[key].for_data(self._context)
        self._resources.callback(environments.close)
        return environments

    def _connect_agent(self, transcripts: TranscriptFactory) -> Callable[..., EpisodeCoroutine]:
        """Return the function that runs an episode of the agent. All agents share this rank's endpoint."""
        # Import late: these load aiohttp, which is slow, and only env=agent needs them.
        from padless.agents.endpoint import Endpoint
        from padless.rollout.agent_episode import AgentEpisodes

        if (data := self.source.data).system_prompt:
            raise UserError(
                f"An agent writes its own system message, so set {data.key('system_prompt')}=null."
            )
        if AgentEpisodes not in self._loaded:
            endpoint = Endpoint(self.job.cfg.model.name_or_path, self._ranks, self.job.chat.images)
            self._resources.callback(endpoint.close)
            self._loaded[AgentEpisodes] = endpoint, cache(self._warn)
        endpoint, warn_once = self._loaded[AgentEpisodes]
        cfg = self.job.cfg
        is_ppo = isinstance(getattr(cfg, "loss", None), PPOLossConfig)
        needs_order = is_ppo or cfg.turn_discount is not None or self.rewards.rewards.keys() != {"env"}
        return AgentEpisodes(endpoint, AgentTranscriptFactory(transcripts), warn_once, needs_order).run

    def _warn(self, message: str) -> None:
        if self._ranks.is_main:
            console(stderr=True).print(printable(message), soft_wrap=True)

    def _score_instances(self, completions: list[Completion]) -> Future[None]:
        """Start, on a thread, the reward functions that inspect each episode's still open environment."""

        def score() -> None:
            with errors_in_source(self.source):
                try:
                    self.rewards.score_instances(completions, self._state.step)
                except UserError as error:
                    raise RewardFailed(str(error)) from error

        return self._scoring_thread.submit(score)

    def _require_unchanged_prompt(self, example: Example) -> None:
        """Raise if a recipe has edited an example's prompt, which an environment would silently ignore."""
        for split in self._splits:
            if 0 <= example.index < len(split):
                stored = split[example.index]
                same_tokens = np.array_equal(stored.sequences[0].tokens, example.sequences[0].tokens)
                if same_tokens and stored.prompt == example.prompt:
                    return
        raise UserError(
            "The recipe has changed an example's prompt, but an environment's episodes start from the "
            "prompts in the data. To add text to a prompt, return it from the environment's reset."
        )

    @cached_property
    def _context(self) -> RunContext:
        job, source = self.job, self.source
        runs_user_code = source.reward.functions or source.env.active
        columns = self._find_columns() if runs_user_code else ()
        steps_per_epoch = len(job.sampler) if job.num_steps else 1
        is_csv = any(has_csv_files(path, source.data) for path in (source.data.path, source.data.eval_path))
        return RunContext(
            job.chat,
            columns,
            job.num_steps,
            steps_per_epoch,
            self._find_prompt_columns(),
            is_csv,
            max_length=job.max_length,
            data=source.data,
            env=source.env,
        )

    def _find_prompt_columns(self) -> tuple[str, ...]:
        """Return the names of the dataset's prompt columns, both as written and in normalised form."""
        names = []
        for examples in self._splits:
            columns = examples.metadata["columns"]
            if name := columns.get("prompt") or columns.get("messages") or columns.get("text"):
                names += [name, normalise_name(name)]
        return tuple(dict.fromkeys(names))

    def _find_columns(self) -> tuple[str, ...]:
        """Return the column names in a sample of the rows, since not every row need have every column."""
        rows = (
            examples[index].row
            for examples in self._splits
            for index in range(0, len(examples), ceil(len(examples) / ROWS_FOR_COLUMN_NAMES))
        )
        return tuple(dict.fromkeys(name for row in rows for name in row))


@contextmanager
def open_rewards_and_envs(job: Job, ranks: Ranks, state: TrainState) -> Iterator[dict[str, RewardsAndEnv]]:
    """Yield a `RewardsAndEnv` for each dataset and evaluation set, by name. Stop their processes on exit."""
    loaded: dict[Any, Any] = {}
    by_dataset = {
        name: RewardsAndEnv(job, source, ranks, state, loaded) for name, source in job.data_sources.items()
    }
    try:
        yield by_dataset
    finally:
        for entry in reversed(by_dataset.values()):  # a later one may use an earlier one's worker process
            entry.close()


def load_rewards_and_envs(by_dataset: dict[str, RewardsAndEnv], logger: Logger, is_required: bool) -> bool:
    """Load all rewards and environments, and return whether the data has the columns that they need.

    A missing column is an error if `is_required`. Otherwise the run skips the rewards and reports only a
    loss, which is possible under `eval_only`.
    """
    for entry in by_dataset.values():
        entry.load()
    try:
        for entry in by_dataset.values():
            entry.check_columns()
    except UserError as error:
        if is_required:
            raise
        logger.console.say(f"Scoring by loss alone. {error}")
        return False
    return True
