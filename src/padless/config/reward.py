"""The `reward` group."""

from dataclasses import dataclass, field


@dataclass
class RewardConfig:
    weights: dict[str, float] = field(default_factory=dict)
    path: str | None = None
