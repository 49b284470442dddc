"""Reduces losses and metrics in a way that does not depend on how a batch is cut up.

`token_weights` and `pair_weights` express a mean over the entire update as weights, so a `Loss` is only a
weighted sum. A metric is a `Mean`, kept as a total and a count. Both add up over microbatches and ranks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

# A value within this fraction of a quantile counts as reaching it. Tokens with the same prefix have the same
# entropy, and rounding, which differs between padding layouts, must not break such a tie. In fp32, that
# rounding is up to 1e-5 on SmolLM2-135M.
QUANTILE_MARGIN = 1e-4


@dataclass(frozen=True)
class Mean:
    """A metric's mean, kept as a total and a count. `float(mean)` is their ratio, or 0 with no count."""

    total: Tensor | float = 0.0
    count: Tensor | float = 0.0

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None = None) -> "Mean":
        """Return the mean of `values` where `mask` is true, or of all of them. It has no gradient."""
        values = values.detach().float()
        if mask is None:
            return cls(values.sum(), values.numel())
        return cls(values.where(mask, 0).sum(), mask.sum())

    def __float__(self) -> float:
        return float(self.total / self.count) if self.count else 0.0


def sum_metrics(parts: Iterable[dict[str, Mean]]) -> dict[str, Mean]:
    """Combine the metrics of several microbatches or ranks by name, into means that hold plain floats."""
    sums: dict[str, Mean] = {}
    for part in parts:
        for name, mean in part.items():
            so_far = sums.get(name, Mean())
            sums[name] = Mean(so_far.total + float(mean.total), so_far.count + float(mean.count))
    return sums


@dataclass(frozen=True)
class Loss:
    """The return value of a loss function, for the rows that it was called with.

    Attributes:
        total: A scalar, the weighted sum of those rows' losses. The weights must already hold every
            denominator, as `token_weights` gives them, since the totals of all microbatches are added up.
        metrics: Means to log, by name. Each is combined over all microbatches and ranks.
    """

    total: Tensor
    metrics: dict[str, Mean] = field(default_factory=dict)


def token_weights(mask: Tensor, reduction: str = "token_mean", length: int | None = None) -> Tensor:
    """Return `[N, R]` weights such that `(weights * losses).sum()` averages the losses where `mask` is true.

    `reduction` is one of:

    - "token_mean": the mean over all tokens of the batch.
    - "sequence_mean": the mean over each row's tokens, and then over the rows.
    - "constant_length": each row's sum divided by `length`, and then the mean over the rows, as in Dr. GRPO.
    """
    match reduction:
        case "token_mean":
            return mask / mask.sum().clamp(min=1)
        case "sequence_mean":
            return mask / (len(mask) * mask.sum(-1, keepdim=True).clamp(min=1))
        case "constant_length" if length:
            return mask / (len(mask) * length)
    raise ValueError(
        f"reduction must be token_mean, sequence_mean or constant_length (with `length`), not {reduction!r}."
    )


def top_quantile(values: Tensor, mask: Tensor, share: float) -> Tensor:
    """Return the part of `mask` that has the highest `share` of its `values`. All tensors are `[N, R]`.

    A token is kept if its value is at least the `1 - share` quantile, so ties are all kept.
    """
    if not mask.any():
        return mask
    threshold = np.quantile(values[mask].double().numpy(), 1 - share)  # torch's takes at most 2^24 values
    return mask & (values >= threshold - QUANTILE_MARGIN * abs(threshold))


def pair_weights(rows: int) -> Tensor:
    """Return `[rows]` loss weights that average over preference pairs: each is 1 / the number of pairs."""
    return torch.full((rows,), 2 / rows)


def chosen_weights(mask: Tensor) -> Tensor:
    """Return `[N, R]` weights that average over the tokens of the chosen replies, which are the even rows."""
    return token_weights(mask & (torch.arange(len(mask)) % 2 == 0)[:, None])
