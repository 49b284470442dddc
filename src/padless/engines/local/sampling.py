"""Samples tokens from logits, with the Gumbel-max trick and no GPU-to-host sync.

A sampled token depends only on its request's seed, its position and its logits, and never on the rest of the
batch.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.interface import NO_FILTER, Request, SamplingFilter
from padless.engines.local.attention_metadata import IntArray
from padless.kernels.attention import concat
from padless.kernels.fused_head import BLOCK_LOGITS, FusedHead, rows_per_chunk
from padless.model.compile import Compiler, call_compiled, keep_sizes_static

CHUNK_SIZE = 256  # sampling a vocabulary chunk first, and then a token in it, needs far less noise
PLAIN_HEAD = FusedHead()  # for logits that need no scale or softcap


class Sampler(NamedTuple):
    """Samples one token for each request of a batch.

    The requests' seeds, positions and temperatures are passed in a tensor, so that one CUDA graph serves all
    batches with equal samplers.
    """

    filters: tuple[SamplingFilter, ...] = (NO_FILTER,)  # those that the requests use: nearly always one

    @classmethod
    def for_requests(cls, requests: list[Request]) -> tuple["Sampler", IntArray]:
        """Return the sampler of these requests, and the `[4, requests]` settings to call it with.

        The settings are each request's number of sampled tokens, its seed, the bits of its temperature as a
        float64, and the index of its filter.
        """
        filters = sorted({request.sampling_filter for request in requests})
        settings = [
            [len(request.ids) for request in requests],
            [request.seed for request in requests],
            np.array([request.temperature for request in requests], np.float64).view(np.int64),
            [filters.index(request.sampling_filter) for request in requests],
        ]
        return cls(tuple(filters)), np.array(settings, np.int64)

    def __call__(
        self, raw_logits: Tensor, head: FusedHead, settings: Tensor, compiler: Compiler | None = None
    ) -> Tensor:
        """Return float64 `[rows, 3]`: each row's token, its log-prob and the entropy of its distribution.

        `raw_logits` is the LM head's `[rows, vocabulary]` output, to which `head` applies the model's logit
        scale and softcap.
        """
        if compiler and self.filters == (NO_FILTER,):
            positions, seeds, temperature_bits, _ = settings
            temperatures = temperature_bits.view(torch.float64)
            return call_compiled(compiler, sample_tokens, raw_logits, temperatures, seeds, positions, head)
        # In eager mode, a few rows at a time keep the fp32 temporaries small.
        size = rows_per_chunk(BLOCK_LOGITS, raw_logits.shape[1], raw_logits.device)
        blocks = zip(raw_logits.split(size), settings.split(size, dim=1))
        return concat([self._sample_eagerly(head.logits(raw), block) for raw, block in blocks], dim=0)

    def _sample_eagerly(self, logits: Tensor, settings: Tensor) -> Tensor:
        positions, seeds, temperature_bits, filter_ids = settings
        temperatures = temperature_bits.view(torch.float64)
        for number, sampling_filter in enumerate(self.filters):
            if sampling_filter != NO_FILTER:
                filtered = apply_top_k_top_p(logits / _divisors(temperatures), sampling_filter)
                logits = logits.masked_fill(filtered.isneginf() & (filter_ids[:, None] == number), -torch.inf)
        return sample_tokens(logits, temperatures, seeds, positions)


def sample_tokens(
    raw_logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, head: FusedHead = PLAIN_HEAD
) -> Tensor:
    """Sample a token for each row of `[n, vocabulary]` logits. A temperature of 0 is greedy.

    `temperatures`, `seeds` and `positions` are `[n]`. Returns float64 `[n, 3]`: each token, its log-prob and
    the entropy of its distribution. Compiled, this reads the logits once, and stores none of them in fp32.
    """
    keep_sizes_static(raw_logits, 1)
    (rows, vocab_size), divisors = raw_logits.shape, _divisors(temperatures)
    logits = head.logits(raw_logits)
    if padding := -vocab_size % CHUNK_SIZE:
        logits = F.pad(logits, (0, padding), value=-torch.inf)
    chunks = logits.view(rows, -1, CHUNK_SIZE)

    # Reduce each chunk to three numbers, relative to its own largest logit. All are [n, chunks].
    chunk_max = chunks.amax(-1).clamp(min=torch.finfo(torch.float32).min)  # a filter may leave only -inf
    shifted = (chunks - chunk_max[..., None]).div_(divisors[..., None])
    weights = shifted.exp()
    mass, moment = weights.sum(-1), shifted.mul_(weights).nansum(-1)

    row_max = chunk_max.amax(-1, keepdim=True)
    offsets = (chunk_max - row_max) / divisors
    scales = offsets.exp()
    total = (scales * mass).sum(-1)
    entropies = total.log() - (scales * (moment + offsets * mass)).nansum(-1) / total

    noise = _gumbel_noise(seeds, positions, CHUNK_SIZE + chunks.shape[1])
    is_greedy = temperatures[:, None] == 0
    chunk = torch.where(is_greedy, offsets, offsets + mass.log() + noise[:, CHUNK_SIZE:]).argmax(-1)
    ids = chunk[:, None] * CHUNK_SIZE + torch.arange(CHUNK_SIZE, device=chunk.device)
    candidates = head.logits(raw_logits.gather(1, ids.clamp(max=vocab_size - 1)))
    candidates = ((candidates - row_max) / divisors).where(ids < vocab_size, -torch.inf)
    choice = torch.where(is_greedy, candidates, candidates + noise[:, :CHUNK_SIZE]).argmax(-1)
    logprobs = candidates.gather(1, choice[:, None])[:, 0] - total.log()
    return torch.stack([x.double() for x in (chunk * CHUNK_SIZE + choice, logprobs, entropies)], dim=1)


def _divisors(temperatures: Tensor) -> Tensor:
    """Return fp32 `[n, 1]` temperatures to divide logits by. Greedy decoding reports log-probs at 1."""
    return temperatures.where(temperatures > 0, 1).float()[:, None]


def apply_top_k_top_p(logits: Tensor, sampling_filter: SamplingFilter) -> Tensor:
    """Set the `[n, vocabulary]` logits outside the top-k and top-p to -inf, without a GPU sync."""
    top_k, top_p = sampling_filter
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        descending, order = logits.softmax(-1).sort(descending=True, stable=True)
        beyond = descending.cumsum(-1) - descending >= top_p
        logits = logits.masked_fill(torch.zeros_like(beyond).scatter(1, order, beyond), -torch.inf)
    return logits


def _gumbel_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return `[n, count]` Gumbel noise that depends only on each request's seed and position (SplitMix64)."""
    counters = positions[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    bits = seeds[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _logical_shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _logical_shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (_logical_shift_right(bits ^ _logical_shift_right(bits, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _signed(constant: int) -> int:
    """Return the int64 with the same bits as an unsigned constant of 2**63 or more."""
    return constant - 2**64


def _logical_shift_right(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)  # torch's own shift repeats the sign bit
