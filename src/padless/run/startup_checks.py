"""Chooses a model's kernels, padding layout and decoding implementation, by running the start-up checks.

Each check compares an optimised implementation with a reference one, and is defined elsewhere, such as in
`model/self_check.py`. Config settings are checked earlier, by `model/validation.py`.
"""

from dataclasses import dataclass, replace

import torch

from padless.engines.local.select_decoder import DecoderChoice, select_decoder
from padless.layout.inputs import Layout
from padless.model.blocks import run_in_fp32
from padless.model.heads import Policy
from padless.model.select_kernels import (
    FastPathChecks,
    can_split_sequences,
    select_flash_version,
    select_kernels,
    select_layout,
    use_built_in_flash,
)
from padless.model.self_check import Probe


@dataclass(frozen=True)
class FastPaths:
    """The fastest padding layout and decoding implementation that matched the unmodified model's results."""

    layout: Layout
    why_not_faster: str | None  # why `padding=auto` passed over a faster layout
    splits_sequences: bool  # a sequence may be split across microbatches
    decoder: DecoderChoice | None
    probe: Probe  # knows the model's attention and recurrent layers, for later checks


def select_fast_paths(
    policy: Policy,
    checks: FastPathChecks,
    dtype: torch.dtype,
    max_length: int,
    *,
    padding: str = "auto",
    pad_id: int = 0,
    decodes: bool = False,
    keep_logits: bool = False,
    is_teacher: bool = False,
) -> FastPaths:
    """Give a freshly loaded model the fastest kernels that match a reference. All ranks must call it.

    `keep_logits` lets the fused LM head keep its logits for the backward pass on a GPU, which is faster but
    takes memory. With `is_teacher`, the FlashAttention version stays as it was chosen for the policy, because
    it applies to the whole process.
    """
    device = checks.ranks.device
    with run_in_fp32(policy, device):
        probe = Probe(policy, device, max_length)
        if is_teacher:
            select_kernels(probe, checks, dtype)
        else:
            use_built_in_flash()  # an earlier job of a sweep may have chosen another version
            select_kernels(probe, checks, dtype)
            select_flash_version(probe, checks, dtype)
        layout, why_not_faster = select_layout(probe, checks, padding, pad_id)
        splits_sequences = can_split_sequences(probe, checks, layout)
        decoder = select_decoder(probe, checks, layout, dtype) if decodes else None
    if policy.head and keep_logits and device.type == "cuda":
        policy.head = replace(policy.head, keeps_all_chunks=True)
    return FastPaths(layout, why_not_faster, splits_sequences, decoder, probe)
