"""Drawing tokens so that a row's draw depends on its own key and logits, and on nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.interface import NO_FILTER, SamplingFilter

BLOCK = 256  # a block of the vocabulary is drawn first and then a token in it, which needs far less noise


def sample_tokens(
    logits: Tensor,
    temperature: float,
    keys: Tensor,
    positions: Tensor,
    truncation: SamplingFilter = NO_FILTER,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gumbel-max on `[n, vocabulary]`. Returns the tokens, their log-probs and the entropies, `[n]` each."""
    scaled = logits / temperature if temperature not in (0, 1) else logits
    logprobs = apply_top_k_top_p(scaled, truncation).log_softmax(-1)
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    else:
        rows = torch.arange(len(logits), device=logits.device)
        if spare := -logits.shape[1] % BLOCK:
            probabilities = F.pad(probabilities, (0, spare))
        blocks = probabilities.view(len(logits), -1, BLOCK)
        noise = _gumbel(keys, positions, BLOCK + blocks.shape[1])
        block = (blocks.sum(-1).log() + noise[:, BLOCK:]).argmax(-1)
        tokens = block * BLOCK + (blocks[rows, block].log() + noise[:, :BLOCK]).argmax(-1)
    return tokens, logprobs.gather(-1, tokens[:, None])[:, 0], entropies


def apply_top_k_top_p(logits: Tensor, truncation: SamplingFilter) -> Tensor:  # [n, vocabulary]
    """With minus infinity for the tokens that are left out. No shape depends on a value, so no GPU waits."""
    top_k, top_p = truncation
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        falling, order = logits.softmax(-1).sort(descending=True, stable=True)
        beyond = falling.cumsum(-1) - falling >= top_p
        logits = logits.masked_fill(torch.zeros_like(beyond).scatter(1, order, beyond), -torch.inf)
    return logits


def _gumbel(keys: Tensor, positions: Tensor, count: int) -> Tensor:  # [n, count]
    """SplitMix64 as a counter-based generator: no state, so no dependence on the order of draws."""
    counters = positions[:, None] * count + torch.arange(1, count + 1, device=keys.device)
    bits = keys[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (_shifted(bits ^ _shifted(bits, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _signed(constant: int) -> int:
    return constant - 2**64


def _shifted(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)  # torch's own shift repeats the sign bit
