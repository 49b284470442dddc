"""Merges attention results over disjoint sets of keys, by the log-sum-exp of each query's scores.

Given the merged output and log-sum-exp, a flash kernel's backward pass on one set of keys yields exactly that
set's part of the gradient. An attention sink is one more score with a value of zero, so it is merged in the
same way, and kernels need not know about sinks.
"""

import torch
from torch import Tensor


def merge_output_(
    output: Tensor, logsumexp: Tensor, part: Tensor, part_logsumexp: Tensor, *, in_fp32: bool
) -> Tensor:
    """Merge the attention output `part` into `output` in place. Call `merge_logsumexp_` afterwards.

    Outputs are `[..., dim]` and log-sum-exps fp32 `[...]`. `in_fp32` says that `output` is an fp32 total,
    which one `lerp_` can update. Otherwise `output` keeps the kernel's dtype and only the weights are fp32.
    """
    if in_fp32:
        return output.lerp_(part.float(), (part_logsumexp - logsumexp).sigmoid_()[..., None])
    log_odds = (part_logsumexp - logsumexp)[..., None]
    return output.mul_((-log_odds).sigmoid_()).addcmul_(part, log_odds.sigmoid_())


def merge_logsumexp_(logsumexp: Tensor, part_logsumexp: Tensor) -> Tensor:
    """Extend `logsumexp` in place to cover the scores whose log-sum-exp is `part_logsumexp`."""
    return logsumexp.copy_(torch.logaddexp(logsumexp, part_logsumexp))


def merge_sinks_(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    """Merge `[heads]` sinks into a `[tokens, heads, dim]` output and its fp32 log-sum-exp, in place."""
    output.mul_((logsumexp - sinks.float()).sigmoid_()[..., None])
    merge_logsumexp_(logsumexp, sinks.float())


def sinks_backward(grad_output: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Return the `[heads]` gradient of the sinks, from the output and log-sum-exp after `merge_sinks_`."""
    probabilities = (sinks.float() - logsumexp).exp_()
    return -(probabilities * (grad_output.float() * output).sum(-1)).sum(0)
