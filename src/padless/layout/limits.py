"""The limits that a plan must respect, and the cost model by which plans are compared."""

from collections.abc import Iterable
from dataclasses import dataclass

from padless.layout.microbatch import DENSE_LAYOUTS, SequenceSlice

FORWARD_COST = 1 / 3  # of a forward pass alone, relative to forward and backward together
# On a GPU, attention gathers the keys of a microbatch that shares any prefix. Judged by the bytes moved, so
# many gathered keys cost as much as computing one token. In a model wider than Qwen3-0.6B it takes more.
COPIES_PER_TOKEN = 30
# The fixed cost of a prefix microbatch's two passes, in tokens: reading the weights, and on a GPU launches.
CPU_PREFIX_OVERHEAD, GPU_PREFIX_OVERHEAD = 64, 1024


@dataclass(frozen=True)
class PlanLimits:
    """The settings that decide how a batch is cut into microbatches. Set either `max_tokens` or `size`."""

    layout: str
    max_tokens: int | None = None  # the token budget of a microbatch, padding included
    size: int | None = None  # the number of sequences, or pairs, in a microbatch
    sort: bool = True  # whether sequences may be reordered
    ranks: int = 1
    hidden_size: int = 1024  # sets the cost of attention relative to the linear layers
    sharing_costs: bool = False  # true on a GPU, where a microbatch shares prefixes only if that saves work
    across_passes: bool = True  # whether the model can continue a sequence from the prefix cache

    def __str__(self) -> str:
        return str(self.size) if self.size else f"up to {self.max_tokens:,} positions"

    @property
    def splits_sequences(self) -> bool:
        """Whether one sequence may be spread over several microbatches."""
        return self.across_passes and not self.size and self.layout not in DENSE_LAYOUTS

    @property
    def prefix_overhead(self) -> int:
        """The fixed cost of one more prefix microbatch, in tokens.

        It is at most an eighth of the token budget, since a budget is assumed to make a pass efficient.
        """
        overhead = GPU_PREFIX_OVERHEAD if self.sharing_costs else CPU_PREFIX_OVERHEAD
        return min(overhead, (self.max_tokens or 0) // 8)

    def cost(self, spans: Iterable[tuple[int, int]]) -> float:
        """Estimate the work of computing these `(start, end)` spans of sequences, in tokens.

        A token counts 1 for the linear layers, plus a term for attention that grows with its position.
        """
        # A token takes about 24 d^2 FLOPs in a block's linear layers, and 4 d for each key that it reads.
        return sum((end - start) * (1 + (start + end) / (12 * self.hidden_size)) for start, end in spans)

    def sharing_gain(self, slices: list[SequenceSlice]) -> int:
        """Estimate the work that sharing prefixes among these slices saves, minus the gathers that it adds.

        Only the sign matters. The result is an integer so that the gains of several groups add up exactly.
        """
        if not self.sharing_costs:
            return 0
        token = 36 * self.hidden_size  # one token's cost, in units in which a forward pass reads a key for 2
        return sum(
            shared * (token + 3 * shared) - stop * token // COPIES_PER_TOKEN
            for _, _, shared, stop, _ in slices
        )
