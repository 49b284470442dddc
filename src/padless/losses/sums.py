"""What a loss returns: sums, which add up over microbatches and ranks where means would not."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Mean:
    total: Tensor | float = 0.0
    count: Tensor | float = 0.0

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> "Mean":
        values = values.detach().float()
        if mask is None:
            return cls(values.sum(), values.numel())
        return cls(values.where(mask, 0).sum(), mask.sum())

    def __float__(self) -> float:
        return float(self.total / self.count) if self.count else 0.0


def sum_metrics(parts: Iterable[dict[str, Mean]]) -> dict[str, Mean]:
    sums: dict[str, Mean] = {}
    for part in parts:
        for name, mean in part.items():
            so_far = sums.get(name, Mean())
            sums[name] = Mean(so_far.total + float(mean.total), so_far.count + float(mean.count))
    return sums


@dataclass(frozen=True)
class Loss:
    total: Tensor  # these rows' weighted sum; the weights already hold every denominator
    metrics: dict[str, Mean] = field(default_factory=dict)
