"""Samples tokens so that a row's token depends only on its seed, position and logits, not on the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.interface import NO_FILTER, SamplingFilter

CHUNK_SIZE = 256  # sampling a vocabulary chunk first, and then a token in it, needs far less noise


def sample_tokens(
    logits: Tensor,
    temperature: float,
    seeds: Tensor,
    positions: Tensor,
    sampling_filter: SamplingFilter = NO_FILTER,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample a token for each row of `[n, vocabulary]` logits, with the Gumbel-max trick.

    `seeds` and `positions` are `[n]`. Returns the tokens, their log-probs and the entropies, `[n]` each.
    """
    scaled = logits / temperature if temperature not in (0, 1) else logits
    logprobs = apply_top_k_top_p(scaled, sampling_filter).log_softmax(-1)
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    else:
        rows = torch.arange(len(logits), device=logits.device)
        if padding := -logits.shape[1] % CHUNK_SIZE:
            probabilities = F.pad(probabilities, (0, padding))
        chunks = probabilities.view(len(logits), -1, CHUNK_SIZE)
        noise = _gumbel_noise(seeds, positions, CHUNK_SIZE + chunks.shape[1])
        chunk = (chunks.sum(-1).log() + noise[:, CHUNK_SIZE:]).argmax(-1)
        tokens = chunk * CHUNK_SIZE + (chunks[rows, chunk].log() + noise[:, :CHUNK_SIZE]).argmax(-1)
    return tokens, logprobs.gather(-1, tokens[:, None])[:, 0], entropies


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
    """Return `[n, count]` Gumbel noise from SplitMix64, which is stateless, so call order is irrelevant."""
    counters = positions[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    bits = seeds[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _logical_shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _logical_shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (_logical_shift_right(bits ^ _logical_shift_right(bits, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _signed(constant: int) -> int:
    return constant - 2**64


def _logical_shift_right(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)  # torch's own shift repeats the sign bit
