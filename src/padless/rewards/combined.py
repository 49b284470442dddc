"""The weighted sum of the configured rewards."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from padless.batch import Completion, Example
from padless.config import RewardConfig, validate
from padless.envs import Environments
from padless.envs.context import RunContext
from padless.errors import UserError
from padless.rewards.answers import MATH_GRADER, AnswerReward, exact_match, word_f1
from padless.rewards.arguments import INSTANCES, ArgumentBuilder
from padless.rewards.base import AnnotatedScore, Reward, ScoringAborted, ShouldStop
from padless.rewards.file import FileReward, load_file_rewards
from padless.rewards.reply import ReplyExtractor


@dataclass(frozen=True)
class Score:
    total: float | None  # the weighted sum of the parts that apply; None if there is none
    parts: dict[str, float | None]  # unweighted; None where a reward does not apply
    extra: dict[str, Any] = field(default_factory=dict)  # `part/key`: what else a function reported


class EnvironmentReward:
    def check(self, example: Example) -> None:
        """Any row will do."""

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[float | None]:
        return [completion.reward for completion in completions]


@dataclass(frozen=True)
class Rewards:
    rewards: dict[str, Reward]
    weights: dict[str, float]

    @property
    def sees_groups(self) -> bool:
        """Whether some function is called with a batch, which must hold whole groups."""
        return any(arguments.batched for arguments in self._arguments())

    @property
    def reads_instances(self) -> bool:
        """Whether some function gets the environment's live instances."""
        return bool(self._instance_readers())

    @property
    def reads_groups_of_instances(self) -> bool:
        return any(reward.arguments.batched for reward in self._instance_readers().values())

    def check(self, example: Example) -> None:
        """Raise a `UserError` if the row lacks a column that a reward needs."""
        for reward in self.rewards.values():
            reward.check(example)

    def __call__(
        self, completions: list[Completion], stop: ShouldStop = lambda: False, steps_done: int = 0
    ) -> list[Score]:
        """Once `stop()` is true, return empty scores for the caller to discard."""
        if not (completions and self.rewards):
            return [Score(0.0, {}) for _ in completions]
        try:
            columns = [
                [each.early_scores[name] for each in completions]
                if all(name in each.early_scores for each in completions)
                else reward(completions, stop, steps_done)
                for name, reward in self.rewards.items()
            ]
        except ScoringAborted:
            columns = [[None] * len(completions) for _ in self.rewards]
        return [self._score(dict(zip(self.rewards, row))) for row in zip(*columns)]

    def score_instances(self, completions: list[Completion], steps_done: int) -> None:
        """Runs the functions that read instances while those are alive, and keeps the scores for later."""
        for name, reward in self._instance_readers().items():
            for completion, score in zip(completions, reward(completions, lambda: False, steps_done)):
                completion.early_scores[name] = score

    def close(self) -> None:
        """End the rewards' processes, and any that those started."""
        for name, reward in self.rewards.items():
            if isinstance(reward, FileReward):
                reward.file.close()
            elif name == "math":
                MATH_GRADER.close()

    def _instance_readers(self) -> dict[str, FileReward]:
        files = {name: each for name, each in self.rewards.items() if isinstance(each, FileReward)}
        return {name: each for name, each in files.items() if each.arguments.takes_instances}

    def _arguments(self) -> list[ArgumentBuilder]:
        return [reward.arguments for reward in self.rewards.values() if isinstance(reward, FileReward)]

    def _score(self, results: dict[str, float | AnnotatedScore | None]) -> Score:
        parts: dict[str, float | None] = {}
        extra: dict[str, Any] = {}
        for name, result in results.items():
            if isinstance(result, AnnotatedScore):
                extra |= {f"{name}/{key}": value for key, value in result.extra.items()}
            parts[name] = result.score if isinstance(result, AnnotatedScore) else result
        # A part of weight 0 is only logged, so it cannot stand in for a missing score.
        counted = [name for name in parts if self.weights[name]] or parts
        weighted = [self.weights[name] * part for name in counted if (part := parts[name]) is not None]
        return Score(sum(weighted, 0.0) if weighted else None, parts, extra)


def load_rewards(
    config: RewardConfig,
    device: torch.device | str = "cpu",
    context: RunContext | None = None,
    environments: Environments | None = None,
    required: bool = True,
    loaded: dict[Any, Any] | None = None,
) -> Rewards:
    """Calls that share `loaded` share their models and files."""
    validate(config, "reward.")
    loaded = {} if loaded is None else loaded
    own: dict[str, Reward] = {}
    if environments and environments.gives_reward:
        if "env" in config.functions:
            raise UserError("reward.functions: `env` is the environment's curve. Rename the function.")
        own["env"] = EnvironmentReward()
    elif required and not config.weights:
        other = f", or give {environments.cfg.path} a class with get_reward()" if environments else ""
        raise UserError(f"Choose a reward: reward=f1, exact, math, model or file{other}.")
    weights, context = dict.fromkeys(own, 1.0) | config.part_weights(), context or RunContext()
    if environments:
        names = ("messages", "turn_ids", *INSTANCES * environments.has_instances)
        context = replace(context, episode_arguments=names)
    if config.path:
        host = environments.worker if environments else None
        own.update(load_file_rewards(config, torch.device(device).index, context, host, loaded))
    if "model" in weights:
        if (key := (config.name_or_path, config.label, config.input, config.max_tokens)) not in loaded:
            loaded[key] = _classifier(config, device, context)
        own["model"] = loaded[key]
    return Rewards({name: own.get(name) or _against_answer(name, context) for name in weights}, weights)


def _classifier(config: RewardConfig, device: torch.device | str, context: RunContext) -> Reward:
    # transformers' models take seconds to import.
    from padless.rewards.classifier import ClassifierReward

    return ClassifierReward(config, device, ReplyExtractor(context.chat))


def _against_answer(name: str, context: RunContext) -> Reward:
    wrapper = ReplyExtractor(context.chat)
    compare = {"f1": word_f1, "exact": exact_match, "math": MATH_GRADER.match}[name]
    return AnswerReward(
        name, compare, needs_ending=name == "math", wrapper=wrapper, lists_are_text=context.lists_are_text
    )
