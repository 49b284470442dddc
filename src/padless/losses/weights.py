"""A reduction, turned into weights over the whole update before anything is cut up."""

import torch
from torch import Tensor


def token_weights(mask: Tensor, reduction: str = "token_mean", length: int | None = None) -> Tensor:
    """`[N, R]` to `[N, R]`. `length` is the constant that `constant_length` divides by."""
    match reduction:
        case "token_mean":
            return mask / mask.sum().clamp(min=1)
        case "sequence_mean":
            return mask / (len(mask) * mask.sum(-1, keepdim=True).clamp(min=1))
        case "constant_length" if length:
            return mask / (len(mask) * length)
    raise ValueError(f"Unknown reduction {reduction!r}, or constant_length without a length.")


def pair_weights(rows: int) -> Tensor:
    """`[N]`: a mean over pairs. Both rows of a pair carry its weight."""
    return torch.full((rows,), 2 / rows)
