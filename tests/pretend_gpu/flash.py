"""FlashAttention 2's variable-length kernels, under torch's own `varlen_attn`.

The limits and the corner cases are those of `flash_api.cpp` and `flash_fwd_kernel.h` in torch's source.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F

ITEM_SIZE = 2


@contextmanager
def installed(card):
    kernels = torch.library.Library("aten", "IMPL")
    try:
        kernels.impl(
            "_flash_attention_forward", lambda *given, **named: forward(card, *given, **named), "CPU"
        )
        kernels.impl(
            "_flash_attention_backward", lambda *given, **named: backward(card, *given, **named), "CPU"
        )
        yield
    finally:
        kernels._destroy()


def forward(card, query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout, causal, _, **options):
    card.calls["flash forward"] += 1
    if (block_table := options.pop("block_table", None)) is not None:
        key, value, cu_seqlens_k = _gather_pages(key, value, block_table, cu_seqlens_q, options["seqused_k"])
    _check(card, query, key, value, cu_seqlens_q, cu_seqlens_k, used := options.pop("seqused_k", None))
    output = torch.full_like(query, torch.nan)  # what the kernel does not write is left as it was found
    logsumexp = torch.full((query.shape[1], len(query)), torch.nan)
    for queries, keys in _segments(cu_seqlens_q, cu_seqlens_k, max_q, used):
        q, k, v = _by_head(query[queries], key[keys], value[keys])
        scores = _scores(q, k, causal, max_k, **options)
        output[queries] = _matmul(scores.softmax(-1), v, query.dtype).transpose(0, 1)
        logsumexp[:, queries] = scores.logsumexp(-1) if k.shape[1] else torch.inf
    return output, logsumexp, *torch.zeros(3, 1)


def backward(card, gradient, query, key, value, output, logsumexp, *rest, **options):
    cu_seqlens_q, cu_seqlens_k, max_q, max_k, _, causal, *_ = rest
    card.calls["flash backward"] += 1
    _check(card, query, key, value, cu_seqlens_q, cu_seqlens_k)
    assert logsumexp.is_contiguous() and logsumexp.shape == (query.shape[1], len(query)), (
        "read as [heads, tokens]"
    )
    results = [torch.full_like(states, torch.nan) for states in (query, key, value)]
    scale = options.get("scale") or query.shape[-1] ** -0.5
    for queries, keys in _segments(cu_seqlens_q, cu_seqlens_k, max_q):
        q, k, v, g, o = _by_head(query[queries], key[keys], value[keys], gradient[queries], output[queries])
        weights = (_scores(q, k, causal, max_k, **options) - logsumexp[:, queries, None]).exp()
        grad_scores = weights * (g @ v.mT - (g * o).sum(-1, keepdim=True))
        results[0][queries] = scale * _matmul(grad_scores, k, query.dtype).transpose(0, 1)
        grad_kv = scale * _matmul(grad_scores.mT, q, query.dtype), _matmul(weights.mT, g, query.dtype)
        for result, part in zip(results[1:], grad_kv):
            result[keys] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(results)


def _gather_pages(key, value, block_table, cu_seqlens_q, used):
    """Return the keys and values that the split-KV kernel reads through a block table, and their offsets."""
    page, has_queries = key.shape[1], cu_seqlens_q.diff() > 0
    assert page % 256 == 0, "Paged KV cache block size must be divisible by 256"
    assert block_table.dtype == torch.int32 and block_table.stride(-1) == 1 and len(block_table) == len(used)
    assert used[has_queries].all(), "the log-sum-exp of an empty sequence is written at a wrong address"
    counts = used * has_queries
    offsets = F.pad(counts.cumsum(0), (1, 0))
    sequences = torch.repeat_interleave(counts.long())
    positions = torch.arange(len(sequences)) - offsets[sequences]
    pages = block_table[sequences, positions // page].long()
    spare = (0, 0, 0, 0, 0, int(used.max()))  # for the lengths of sequences without queries
    return *(F.pad(states[pages, positions % page], spare) for states in (key, value)), offsets.int()


def _check(card, query, key, value, cu_seqlens_q, cu_seqlens_k, used=None):
    rules = {
        "FlashAttention only supports Ampere GPUs or newer.": card.bf16,
        "FlashAttention only support fp16 and bf16 data type": query.itemsize == ITEM_SIZE,
        "query, key and value must have the same dtype": query.dtype == key.dtype == value.dtype,
        "cu_seqlens must have dtype int32": cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32,
        "cu_seqlens must be contiguous": cu_seqlens_q.is_contiguous() and cu_seqlens_k.is_contiguous(),
        "cu_seqlens_k must have the shape of cu_seqlens_q": cu_seqlens_q.shape == cu_seqlens_k.shape,
        "Input tensor must have contiguous last dimension": {x.stride(-1) for x in (query, key, value)}
        == {1},
        "FlashAttention only supports head dimension at most 256": query.shape[-1] <= 256,
        "head_size must be a multiple of 8": query.shape[-1] % 8 == 0,
        "v must have the shape of k": key.shape == value.shape,
        "CUDA error: invalid configuration argument": len(cu_seqlens_q) - 1
        < 2**16,  # the launch grid's height
        "CUDA error: an illegal memory access": cu_seqlens_q[-1] <= len(query)
        and cu_seqlens_k[-1] <= len(key),
    }
    if used is not None:
        rules |= {
            "seqused_k must have dtype int32": used.dtype == torch.int32,
            "seqused_k must be contiguous": used.is_contiguous(),
            "seqused_k must have shape (batch_size)": used.shape == (len(cu_seqlens_q) - 1,),
            "CUDA error: an illegal memory access in the keys": (cu_seqlens_k[:-1] + used).max() <= len(key),
        }
    for message, holds in rules.items():
        if not holds:
            raise RuntimeError(message)


def _segments(cu_seqlens_q, cu_seqlens_k, max_q, used=None):
    """Yield the queries and keys that the kernel reads for each sequence. It skips queries past `max_q`.

    Given `seqused_k`, the kernel reads only each sequence's start from `cu_seqlens_k` (`block_info.h`).
    """
    lengths = (cu_seqlens_k.diff() if used is None else used).tolist()
    for (start, stop), first, length in zip(pairwise(cu_seqlens_q.tolist()), cu_seqlens_k.tolist(), lengths):
        if stop > start:
            yield slice(start, min(stop, start + max_q)), slice(first, first + length)


def _by_head(query, *others):
    """Convert each `[tokens, heads, dim]` tensor to fp32 `[query heads, tokens, dim]`."""
    return [
        states.float().transpose(0, 1).repeat_interleave(query.shape[1] // states.shape[1], 0)
        for states in (query, *others)
    ]


def _scores(query, key, causal, max_k, scale=None, window_size_left=-1, window_size_right=-1, **unused):
    assert not any(value is not None for value in unused.values()), f"not modelled: {unused}"
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    positions = torch.arange(key.shape[1])
    distance = (
        torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - positions
    )  # the ends align
    if 0 <= window_size_left < max_k:
        scores.masked_fill_(distance > window_size_left, -torch.inf)
    if causal or window_size_right >= 0:
        scores.masked_fill_(distance < (0 if causal else -window_size_right), -torch.inf)
    return scores


def _matmul(weights, states, dtype):
    return weights.to(dtype).float() @ states  # tensor cores take the weights rounded, and add in fp32
