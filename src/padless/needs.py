"""What follows from the shape of data that a recipe reads."""

from dataclasses import dataclass

from padless.batch import Kind
from padless.config import RunConfig


@dataclass(frozen=True)
class Needs:
    rollouts: bool = False  # it trains on its own completions, so it needs a decoder and rewards
    paired: bool = False  # an example is a chosen and a rejected sequence, which stay in one microbatch
    group_size: int = 1  # completions of each prompt
    new_tokens: int = 0  # room that a prompt leaves for its completion
    temperature: float = 1.0  # in RL the policy is the distribution that completions are drawn from

    @classmethod
    def of(cls, reads: Kind, cfg: RunConfig) -> "Needs":
        if reads != "prompts":
            return cls(paired=reads == "pairs")
        return cls(
            rollouts=True,
            group_size=cfg.rollout.group_size,
            new_tokens=cfg.rollout.max_new_tokens,
            temperature=cfg.rollout.temperature,
        )
