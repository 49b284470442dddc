"""The `reward` group."""

import math
from dataclasses import dataclass, field

from padless.config.fields import choice, number
from padless.errors import UserError

REWARDS = ("f1", "exact", "math", "model", "file")


@dataclass
class RewardConfig:
    weights: dict[str, float] = field(default_factory=dict)  # each chosen reward adds its name
    # reward=file
    path: str | None = None
    functions: list[str] = field(default_factory=list)  # called as TRL or verl would; each can have a weight
    timeout: float | None = number(60.0, above=0)  # seconds a call; null waits for ever
    concurrency: int = number(16, at_least=1)  # calls of an async function in flight, on each rank
    # reward=model
    name_or_path: str | None = None
    label: str | None = None  # the class whose probability is the score
    input: str = choice("auto", "chat", "pair", "joined", "completion")
    max_tokens: int = number(4096, at_least=1)  # positions in one forward

    def part_weights(self) -> dict[str, float]:
        """Listed functions take the place of `file`, whose weight multiplies theirs."""
        weights = {name: weight for name, weight in self.weights.items() if name in REWARDS}
        scale = weights.pop("file") if self.functions else 1
        return weights | {name: scale * self.weights.get(name, 1.0) for name in self.functions}

    def check(self) -> None:
        if self.functions and "file" not in self.weights:
            raise UserError("reward.functions needs reward=file.")
        for name in self.functions:
            if name in (*REWARDS, "mean"):
                raise UserError(
                    f"reward.functions: `{name}` is one of padless's curves. Rename the function."
                )
            if self.functions.count(name) > 1:
                raise UserError(f"reward.functions lists {name} twice. Use +reward.weights.{name}=2.")
        for name, weight in self.weights.items():
            if name not in (known := (*REWARDS, *self.functions)):
                raise UserError(f"reward.weights.{name} names no reward. Choose from {', '.join(known)}.")
            if not math.isfinite(weight):
                raise UserError(f"reward.weights.{name} must be finite, not {weight}.")
        for name, key, example in (("file", "path", "my_reward.py"), ("model", "name_or_path", "<model>")):
            if name in self.weights and not getattr(self, key):
                raise UserError(f"reward={name} needs reward.{key}={example}.")
        for name, keys in (("file", ["path"]), ("model", ["name_or_path", "label", "input"])):
            for key in keys:
                if name not in self.weights and getattr(self, key) != getattr(RewardConfig, key):
                    raise UserError(f"reward.{key} needs reward={name}.")
