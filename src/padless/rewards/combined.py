"""The weighted sum of the configured rewards."""

from dataclasses import dataclass

import torch

from padless.batch import Completion, Example
from padless.config import RewardConfig, validate
from padless.errors import UserError
from padless.rewards.answers import AnswerReward, exact_match, word_f1
from padless.rewards.base import Abandoned, Reward, Stop
from padless.rewards.file import FileReward


@dataclass(frozen=True)
class Score:
    total: float  # the weighted sum of the parts that apply
    parts: dict[str, float | None]  # unweighted; None where a reward does not apply


@dataclass(frozen=True)
class Rewards:
    rewards: dict[str, Reward]
    weights: dict[str, float]

    def check(self, example: Example) -> None:
        """Raise a `UserError` if the row lacks a column that a reward needs."""
        for reward in self.rewards.values():
            reward.check(example)

    def __call__(self, completions: list[Completion], stop: Stop = lambda: False) -> list[Score]:
        """Score on the main thread. Once `stop()` is true, return zeros for the caller to discard."""
        if not completions:
            return []
        try:
            columns = [reward(completions, stop) for reward in self.rewards.values()]
        except Abandoned:
            columns = [[None] * len(completions) for _ in self.rewards]
        return [self._score(dict(zip(self.rewards, row))) for row in zip(*columns)]

    def _score(self, parts: dict[str, float | None]) -> Score:
        weighted = [self.weights[name] * part for name, part in parts.items() if part is not None]
        return Score(sum(weighted, 0.0), parts)


def load_rewards(config: RewardConfig, device: torch.device | str = "cpu") -> Rewards:
    validate(config, "reward.")
    if not config.weights:
        raise UserError("Choose a reward: reward=f1, exact, math, model or file.")
    return Rewards({name: _load(name, config, device) for name in config.weights}, dict(config.weights))


def _load(name: str, config: RewardConfig, device: torch.device | str) -> Reward:
    if name == "file":
        return FileReward(config)
    # sympy and transformers take seconds to import, so only the rewards that use them do.
    if name == "model":
        from padless.rewards.classifier import ClassifierReward

        return ClassifierReward(config, device)
    if name == "math":
        from padless.rewards.maths import math_match

        return AnswerReward(name, math_match, needs_ending=True)
    return AnswerReward(name, {"f1": word_f1, "exact": exact_match}[name])
