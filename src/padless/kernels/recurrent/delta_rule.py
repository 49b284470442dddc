"""The chunked gated delta rule in plain torch and fp32, for a CPU and for a GPU without a kernel package.

transformers' own torch fallback takes 1.7 times as long on a CPU, and launches several times as many kernels.
It slices full-length tensors in its loop over chunks, so each step of its backward pass fills full-length
tensors. Here each chunk is contiguous, and the loop has only the work that depends on the state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def delta_rule(
    inputs: tuple[Tensor, ...], state: Tensor | None, chunk_size: int, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """Return the gated delta rule's `[rows, tokens, heads, value dim]` output, and its final state.

    `inputs` are the query, key, value, log-decay and beta, each `[rows, tokens, heads, ...]`. A state is
    `[rows, heads, key dim, value dim]`, and None means zeros. `normalizes` L2-normalises queries and keys.
    """
    (rows, length, groups, key_dim), (heads, value_dim) = inputs[1].shape, inputs[2].shape[2:]

    def chunked(tensor: Tensor) -> Tensor:  # [chunks, rows, key heads, value heads of each, chunk, dim]
        tensor = tensor.float().reshape(rows, length, groups, tensor.shape[2] // groups, -1)
        if padding := -length % chunk_size:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, 0, 0, padding))
        return tensor.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 4, 2, 5).contiguous()

    query, key, value, decay, beta = map(chunked, inputs)
    if normalizes:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = decay.cumsum(-2)  # the log of the decay since the chunk's start
    future = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=decay.device).triu(1)
    pair_decay = (decay - decay.mT).masked_fill(future, -torch.inf).exp()
    total_decay, query = decay.exp(), query * key_dim**-0.5
    # A token's change to the state depends on the changes of those before it: one triangular system a chunk.
    solved = torch.linalg.solve_triangular(
        key @ key.mT * pair_decay * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    parts = (
        query * total_decay,
        key * total_decay,
        key * (decay[..., -1:, :] - decay).exp(),
        value,
        solved,
        query @ key.mT * pair_decay,
        total_decay[..., -1:, :],
    )
    first = value.new_zeros(rows * heads, key_dim, value_dim) if state is None else state.flatten(0, 1)
    output, last = _ChunkScan.apply(first, *(part.flatten(1, 3) for part in parts))
    output = output.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    output = output[:, :length] if length % chunk_size else output
    return output.to(inputs[0].dtype), last.unflatten(0, (rows, heads))


class _ChunkScan(torch.autograd.Function):
    """The sequential part of the delta rule, on `[chunks, rows * heads, ...]` tensors.

    For each chunk, starting from the state S:

        error = value - read_key @ S
        change = solved @ error
        output = query @ S + scores @ change
        S = decay * S + write_key^T @ change
    """

    @staticmethod
    def forward(ctx: Any, first: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
        query, read_key, write_key, value, solved, scores, decay = parts
        states, last = first.new_empty(len(value), *first.shape), first.new_empty(first.shape)
        states[0], error, change = first, value.clone(), torch.empty_like(value)
        for n, (state, after) in enumerate(zip(states, [*states[1:], last])):
            torch.bmm(solved[n], error[n].baddbmm_(read_key[n], state, alpha=-1), out=change[n])
            torch.mul(state, decay[n], out=after).baddbmm_(write_key[n].mT, change[n])
        ctx.save_for_backward(query, read_key, write_key, solved, scores, decay, states, error, change)
        return (query @ states).add_(scores @ change), last

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_last: Tensor) -> tuple[Tensor, ...]:
        query, read_key, write_key, solved, scores, decay, states, error, change = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_change, grad_error = scores.mT @ grad_output, torch.empty_like(error)
        grad_states = states.new_empty(len(states) + 1, *grad_last.shape)
        torch.matmul(query.mT, grad_output, out=grad_states[:-1])
        grad_states[-1], grad_after = grad_last, grad_states[1:]
        for n in reversed(range(len(states))):
            torch.bmm(solved[n].mT, grad_change[n].baddbmm_(write_key[n], grad_after[n]), out=grad_error[n])
            grad_states[n].addcmul_(grad_after[n], decay[n]).baddbmm_(read_key[n].mT, grad_error[n], alpha=-1)
        return (
            grad_states[0],
            grad_output @ states.mT,
            (grad_error @ states.mT).neg_(),
            change @ grad_after.mT,
            grad_error,
            grad_change @ error.mT,
            grad_output @ change.mT,
            (states * grad_after).sum((-2, -1), keepdim=True),
        )
