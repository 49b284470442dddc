"""Attention sinks on kernels that know none. A sink is one more score of each query, with a value of zero.

So it joins a kernel's result as a block of keys would, by its log-sum-exp. Given the joined output and
log-sum-exp, a flash kernel's backward yields the exact gradients of queries, keys and values.
"""

import torch
from torch import Tensor


def merge_sinks_(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    """`[tokens, heads, dim]`, fp32 `[tokens, heads]` and `[heads]`."""
    output.mul_((logsumexp - sinks.float()).sigmoid_()[..., None])
    logsumexp.copy_(torch.logaddexp(logsumexp, sinks.float()))


def sinks_backward(gradient: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """From what `merge_sinks_` left, and the output's gradient."""
    shares = (sinks.float() - logsumexp).exp_()
    return -(shares * (gradient.float() * output).sum(-1)).sum(0)
