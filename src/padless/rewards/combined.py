"""Loads the configured rewards, and combines their scores into a weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from padless.batch import Completion, Example
from padless.config import RewardConfig, validate
from padless.envs.environments import Environments
from padless.envs.run_context import RunContext
from padless.errors import UserError
from padless.rewards.answers import MATH_GRADER, AnswerReward
from padless.rewards.arguments import INSTANCE_ARGUMENTS
from padless.rewards.base import AnnotatedScore, Reward, ScoringAborted, ShouldStop
from padless.rewards.file import FileReward, load_file_rewards
from padless.rewards.reply import ReplyExtractor


@dataclass(frozen=True)
class Score:
    """One completion's total reward, and what each of the configured rewards gave it."""

    total: float | None  # the weighted sum of the rewards that apply, or None if none does
    parts: dict[str, float | None]  # each reward's unweighted score, or None where it does not apply
    extra: dict[str, Any] = field(default_factory=dict)  # other values to log, as `<reward>/<key>`


class EnvironmentReward:
    """The reward that the environment gave while the episode ran."""

    def check(self, example: Example) -> None:
        """Accept every example, since this reward reads no column."""

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[AnnotatedScore]:
        return [AnnotatedScore(completion.reward, completion.reward_extra) for completion in completions]


@dataclass(frozen=True)
class Rewards:
    """A weighted set of rewards. Call it on a list of completions to get their scores."""

    rewards: dict[str, Reward]
    weights: dict[str, float]

    @property
    def sees_groups(self) -> bool:
        """Whether a reward function takes a batch, and so must get all of a prompt's completions at once."""
        return any(reward.arguments.batched for reward in self._file_rewards().values())

    @property
    def reads_instances(self) -> bool:
        """Whether a reward function takes the episode's environment object as an argument."""
        return bool(self._instance_readers())

    @property
    def reads_groups_of_instances(self) -> bool:
        """Whether a reward function takes a list of environment objects, one per completion.

        The environments of all of a prompt's completions must then stay open until it has been called.
        """
        return any(reward.arguments.batched for reward in self._instance_readers().values())

    def check(self, example: Example) -> None:
        """Raise a `UserError` if the example lacks a column that a reward needs."""
        for reward in self.rewards.values():
            reward.check(example)

    def __call__(
        self, completions: list[Completion], stop: ShouldStop = lambda: False, steps_done: int = 0
    ) -> list[Score]:
        """Score the completions. If `stop()` turns true, return empty scores for the caller to discard."""
        if not (completions and self.rewards):
            return [Score(0.0, {}) for _ in completions]
        columns: list[Sequence[float | AnnotatedScore | None]] = []
        try:
            for name, reward in self.rewards.items():
                if all(name in completion.early_scores for completion in completions):
                    columns.append([completion.early_scores[name] for completion in completions])
                else:
                    columns.append(reward(completions, stop, steps_done))
        except ScoringAborted:
            columns = [[None] * len(completions) for _ in self.rewards]
        return [self._combine(dict(zip(self.rewards, row))) for row in zip(*columns)]

    def score_instances(self, completions: list[Completion], steps_done: int) -> None:
        """Run the reward functions that take environment objects, while those objects are still open.

        The scores are stored in each completion's `early_scores`, where `__call__` later finds them.
        """
        for name, reward in self._instance_readers().items():
            for completion, score in zip(completions, reward(completions, lambda: False, steps_done)):
                completion.early_scores[name] = score

    def close(self) -> None:
        """End the rewards' subprocesses, and any processes that those started."""
        for name, reward in self.rewards.items():
            if isinstance(reward, FileReward):
                reward.file.close()
            elif name == "math":
                MATH_GRADER.close()

    def _file_rewards(self) -> dict[str, FileReward]:
        return {name: reward for name, reward in self.rewards.items() if isinstance(reward, FileReward)}

    def _instance_readers(self) -> dict[str, FileReward]:
        rewards = self._file_rewards()
        return {name: reward for name, reward in rewards.items() if reward.arguments.takes_instances}

    def _combine(self, results: dict[str, float | AnnotatedScore | None]) -> Score:
        parts: dict[str, float | None] = {}
        extra: dict[str, Any] = {}
        for name, result in results.items():
            if isinstance(result, AnnotatedScore):
                parts[name] = result.score
                extra |= {f"{name}/{key}": value for key, value in result.extra.items()}
            else:
                parts[name] = result
        # Leave out rewards of weight 0, which are only logged: if all others return None, the total must be
        # None and not 0.
        counted = [name for name in parts if self.weights[name]] or parts
        weighted = [self.weights[name] * part for name in counted if (part := parts[name]) is not None]
        # Without a reward that failed, the sum would rank the completion as if that reward had given it 0.
        is_known = weighted and not any(getattr(results[name], "failed", False) for name in counted)
        return Score(sum(weighted, 0.0) if is_known else None, parts, extra)


def load_rewards(
    config: RewardConfig,
    device: torch.device | str = "cpu",
    context: RunContext | None = None,
    environments: Environments | None = None,
    required: bool = True,
    loaded: dict[Any, Any] | None = None,
) -> Rewards:
    """Build the rewards that the config names, plus the environment's own if it gives one.

    With `required`, having no reward at all is an error. `loaded` is a cache: pass the same dict to several
    calls, and they share their reward models and imported files.
    """
    validate(config, "reward.")
    loaded = {} if loaded is None else loaded
    context = context or RunContext()
    rewards: dict[str, Reward] = {}

    if environments and environments.gives_reward:
        if "env" in config.functions:
            raise UserError(
                f"{config.key('functions')} lists `env`, which is the name under which the environment's "
                "reward is logged. Rename the function."
            )
        rewards["env"] = EnvironmentReward()
    elif required and not config.weights:
        alternative = f", or give {environments.cfg.path} a class with get_reward()" if environments else ""
        raise UserError(f"Choose a reward: reward=f1, exact, math, model, judge or file{alternative}.")
    weights = dict.fromkeys(rewards, 1.0) | config.part_weights()

    if environments:
        instance_arguments = INSTANCE_ARGUMENTS if environments.has_instances else ()
        context = replace(context, episode_arguments=("messages", "turn_ids", *instance_arguments))
    if config.path:
        env_worker = environments.worker if environments else None
        rewards.update(load_file_rewards(config, torch.device(device).index, context, env_worker, loaded))
    if "model" in weights:
        key = (config.name_or_path, config.label, config.input, config.max_tokens)
        if key not in loaded:
            from padless.rewards.classifier import ClassifierReward  # takes seconds to import

            loaded[key] = ClassifierReward(config, device, ReplyExtractor(context.chat), context.images.store)
        rewards["model"] = loaded[key]
    if config.has_judge:
        from padless.rewards.judge import JudgeReward  # only a run with a judge imports `openai`

        rewards["judge"] = JudgeReward(config, context)
    return Rewards({name: rewards.get(name) or AnswerReward(name, context) for name in weights}, weights)
