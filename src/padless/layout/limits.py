"""The limits that a plan keeps to, and what it takes work to cost."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from padless.layout.microbatch import DENSE_LAYOUTS, SequenceSlice

FORWARD_COST = 1 / 3  # of the work of forward and backward together
# A GPU's attention gathers the keys of a microbatch that shares anything. By the bytes that this moves, so
# many keys cost as much as one token's work, or more in a model wider than Qwen3-0.6B.
COPIES_PER_TOKEN = 30
# What two more passes cost beside their tokens, in tokens: reading the weights, and on a GPU its launches.
CPU_PASSES, GPU_PASSES = 64, 1024


@dataclass(frozen=True)
class PlanLimits:
    layout: str
    max_tokens: int | None = None  # computed positions a microbatch, or
    size: int | None = None  # sequences (or pairs) a microbatch
    sort: bool = True
    ranks: int = 1
    hidden_size: int = 1024  # sets the price of attention against the linear layers
    sharing_costs: bool = False  # as on a GPU; a microbatch then shares only if that repays
    across_passes: bool = True  # whether the model can go on from what an earlier pass kept

    def __str__(self) -> str:
        return str(self.size) if self.size else f"up to {self.max_tokens:,} positions"

    @property
    def splits_sequences(self) -> bool:
        return self.across_passes and not self.size and self.layout not in DENSE_LAYOUTS

    @property
    def cost_of_holding(self) -> int:
        """A budget is taken to be large enough that its passes are efficient."""
        return min(GPU_PASSES if self.sharing_costs else CPU_PASSES, (self.max_tokens or 0) // 8)

    def cost(self, spans: Iterable[tuple[int, int]]) -> float:
        # A token costs about 24 d^2 in a block's linear layers, and 4 d for each key that it reads.
        return sum((end - start) * (1 + (start + end) / (12 * self.hidden_size)) for start, end in spans)

    def gain(self, parts: list[SequenceSlice]) -> int:
        """The work that sharing saves, less what it adds. Whole numbers, so that parts add up exactly."""
        if not self.sharing_costs:
            return 0
        token = 36 * self.hidden_size  # `cost`'s 1, where a forward pass reads a key for 2
        return sum(own * (token + 3 * own) - stop * token // COPIES_PER_TOKEN for _, _, own, stop, _ in parts)
