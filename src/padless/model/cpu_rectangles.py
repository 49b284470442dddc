"""The backward pass of a large rectangle of attention, where oneDNN has faster products than the kernel."""

import torch
from torch import Tensor

from padless.model import products

FEWEST_PAIRS = 2**16  # of a query and a key. Each new shape compiles three kernels
TILE = 512  # queries and keys at a time


def suits_products(query: Tensor, key: Tensor) -> bool:  # [..., tokens, dim] each
    return query.shape[-2] * key.shape[-2] >= FEWEST_PAIRS and products.has_onednn(query)


def rectangle_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As the flash kernel's, on `[key heads, their query heads, tokens, ...]`.

    The gradients of keys and values are already summed over the query heads, so that size is 1.
    """
    key, value = key[:, 0].contiguous(), value[:, 0].contiguous()
    of_query, of_key, of_value = (torch.zeros_like(each) for each in (query, key, value))
    linear, expected = products.onednn_linear, (gradient * output).sum(-1)
    for head in range(len(query)):
        for first in range(0, query.shape[2], TILE):
            rows = head, slice(None), slice(first, first + TILE)
            queries, pulls = (
                each.flatten(0, 1).contiguous() for each in (query[rows] * scale, gradient[rows])
            )
            less_logsumexp, less_expected = -logsumexp[rows].flatten(), -expected[rows].flatten()
            tiles = (each[head].split(TILE) for each in (key, value, of_key, of_value))
            for keys, values, of_keys, of_values in zip(*tiles):
                # [keys, queries], so that what a query subtracts is a product's bias.
                weights = linear(keys, queries, less_logsumexp).exp_()
                of_scores = linear(values, pulls, less_expected).mul_(weights)
                of_values += linear(weights, pulls.T)
                of_keys += linear(of_scores, queries.T)
                of_query[rows].add_(
                    linear(keys.T, of_scores.T).T.unflatten(0, (query.shape[1], -1)), alpha=scale
                )
    return of_query, of_key[:, None], of_value[:, None]
