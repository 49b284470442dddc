"""The chunked gated delta rule in plain torch and fp32, for a CPU and for a GPU without a kernel package.

Transformers' own plain function takes 1.7 times as long on a CPU, and makes several times the launches. It
slices whole tensors in its loop over chunks, so each step of its backward pass fills whole tensors.
Here a chunk's tokens lie together, and the loop holds only what depends on the state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def delta_rule(
    inputs: tuple[Tensor, ...], state: Tensor | None, chunk_size: int, normalizes: bool
) -> tuple[Tensor, Tensor]:
    (rows, length, groups, key_dim), (heads, value_dim) = inputs[1].shape, inputs[2].shape[2:]

    def chunked(tensor: Tensor) -> Tensor:  # [chunks, rows, key heads, heads to each, chunk, dim]
        tensor = tensor.float().reshape(rows, length, groups, tensor.shape[2] // groups, -1)
        if padding := -length % chunk_size:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, 0, 0, padding))
        return tensor.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 4, 2, 5).contiguous()

    query, key, value, decay, beta = map(chunked, inputs)
    if normalizes:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = decay.cumsum(-2)  # its log, since the chunk's start
    future = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=decay.device).triu(1)
    between = (decay - decay.mT).masked_fill(future, -torch.inf).exp()
    so_far, query = decay.exp(), query * key_dim**-0.5
    # A token's change to the state depends on the changes of those before it: one triangular system a chunk.
    solved = torch.linalg.solve_triangular(
        key @ key.mT * between * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    parts = (
        query * so_far,
        key * so_far,
        key * (decay[..., -1:, :] - decay).exp(),
        value,
        solved,
        query @ key.mT * between,
        so_far[..., -1:, :],
    )
    first = value.new_zeros(rows * heads, key_dim, value_dim) if state is None else state.flatten(0, 1)
    output, last = _OverChunks.apply(first, *(part.flatten(1, 3) for part in parts))
    output = output.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    output = output[:, :length] if length % chunk_size else output
    return output.to(inputs[0].dtype), last.unflatten(0, (rows, heads))


class _OverChunks(torch.autograd.Function):
    """Over `[chunks, rows x heads, ...]`. For each chunk, from the state S:

    error = value - reading @ S;  change = solved @ error;  output = query @ S + scores @ change;
    and the next S = decay * S + writing^T @ change.
    """

    @staticmethod
    def forward(ctx: Any, first: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
        query, reading, writing, value, solved, scores, decay = parts
        states, last = first.new_empty(len(value), *first.shape), first.new_empty(first.shape)
        states[0], error, change = first, value.clone(), torch.empty_like(value)
        for n, (state, after) in enumerate(zip(states, [*states[1:], last])):
            torch.bmm(solved[n], error[n].baddbmm_(reading[n], state, alpha=-1), out=change[n])
            torch.mul(state, decay[n], out=after).baddbmm_(writing[n].mT, change[n])
        ctx.save_for_backward(query, reading, writing, solved, scores, decay, states, error, change)
        return (query @ states).add_(scores @ change), last

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_last: Tensor) -> tuple[Tensor, ...]:
        query, reading, writing, solved, scores, decay, states, error, change = ctx.saved_tensors
        d_output = d_output.contiguous()
        d_change, d_error = scores.mT @ d_output, torch.empty_like(error)
        d_states = states.new_empty(len(states) + 1, *d_last.shape)
        torch.matmul(query.mT, d_output, out=d_states[:-1])
        d_states[-1], d_after = d_last, d_states[1:]
        for n in reversed(range(len(states))):
            torch.bmm(solved[n].mT, d_change[n].baddbmm_(writing[n], d_after[n]), out=d_error[n])
            d_states[n].addcmul_(d_after[n], decay[n]).baddbmm_(reading[n].mT, d_error[n], alpha=-1)
        return (
            d_states[0],
            d_output @ states.mT,
            (d_error @ states.mT).neg_(),
            change @ d_after.mT,
            d_error,
            d_change @ error.mT,
            d_output @ change.mT,
            (states * d_after).sum((-2, -1), keepdim=True),
        )
