"""One token of each recurrence on a CPU, with the state changed in place.

Transformers' own steps make several tensors of a state's size, and `conv1d` is slow on so few tokens.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from padless.model.recurrent.recurrences import Convolution, DeltaRule, Mamba2Scan, Recurrence, Tokens


def cpu_step(recurrence: Recurrence, inputs: Tokens, state: Tensor) -> Tensor:
    """The inputs and the output are `[rows, 1, ...]`."""
    tokens = [tensor[:, 0].float() for tensor in inputs]
    if isinstance(recurrence, Convolution):
        output = _convolve(recurrence, state, *tokens)
    elif isinstance(recurrence, DeltaRule):
        output = _delta_rule(recurrence, state, *tokens)
    else:
        output = _mamba2(recurrence, state, *tokens)
    return output[:, None].to(inputs[0].dtype)


def _convolve(convolution: Convolution, state: Tensor, token: Tensor) -> Tensor:  # [rows, channels]
    window = torch.cat([state, token[:, None]], dim=1)
    state.copy_(window[:, 1:])
    output = (window * convolution.weight.T.contiguous()).sum(1)
    if convolution.bias is not None:
        output += convolution.bias
    return _activation(convolution.activation)(output) if convolution.activation else output


@cache
def _activation(name: str) -> Callable[[Tensor], Tensor]:
    from transformers.activations import ACT2FN  # slow to import, and a dry run needs none of it

    return ACT2FN[name]  # each look-up builds a module


def _delta_rule(
    rule: DeltaRule, state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:  # [rows, heads, value dim]
    both = torch.stack([query, key], dim=2)  # [rows, key heads, 2, key dim]
    if rule.normalizes:
        both *= both.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
    both = both.repeat_interleave(value.shape[1] // key.shape[1], dim=1)
    query, key = both.unbind(2)
    # One read serves the query and the key: what this token adds to the output is worked out apart.
    recalled, predicted = (both @ state.mul_(decay.exp()[..., None, None])).unbind(2)
    change = (value - predicted).mul_(beta[..., None])
    state.addcmul_(key[..., None], change[:, :, None])
    return torch.addcmul(recalled, (query * key).sum(-1, keepdim=True), change).mul_(key.shape[2] ** -0.5)


def _mamba2(scan: Mamba2Scan, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """`x` and the output are `[rows, heads, dim]`, and `B` and `C` `[rows, groups, state size]`."""
    state.mul_((dt * scan.A).exp()[..., None, None])
    by_group = state.view(*B.shape[:2], -1, B.shape[2])
    by_group.addcmul_((x * dt[..., None]).reshape(*B.shape[:2], -1, 1), B[:, :, None])
    return (C[:, :, None] @ by_group.mT).view(x.shape).addcmul_(x, scan.D[:, None])
