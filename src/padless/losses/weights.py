"""Loss weights, which express a reduction over an entire update, so that a loss is only a weighted sum."""

import torch
from torch import Tensor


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
    raise ValueError(f"Unknown reduction {reduction!r}, or constant_length without a length.")


def pair_weights(rows: int) -> Tensor:
    """Return `[N]` weights for a mean over the pairs in `rows` rows. Both rows of a pair have its weight."""
    return torch.full((rows,), 2 / rows)
