"""Chooses a model's kernels, padding layout and decoding implementation, by running the start-up checks.

Each check compares an optimised implementation with a reference one, and is defined elsewhere, such as in
`model/self_check.py`. Config settings are checked earlier, by `model/validation.py`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from padless.chat.tokenizer import ChatTokenizer
from padless.config import ModelConfig
from padless.engines.local.select_decoder import DecoderChoice, select_decoder
from padless.errors import UserError
from padless.layout.inputs import Layout
from padless.model.blocks import run_in_fp32
from padless.model.heads import Policy
from padless.model.limits import has_vision
from padless.model.select_kernels import (
    IMAGES,
    FastPathChecks,
    can_split_sequences,
    check_optional_images,
    select_flash_version,
    select_kernels,
    select_layout,
    use_built_in_flash,
)
from padless.model.self_check import Probe

if TYPE_CHECKING:
    from padless.model.vision.self_check import ImageRun
    from padless.run.job import Job


@dataclass(frozen=True)
class FastPaths:
    """The fastest padding layout and decoding implementation that matched the unmodified model's results."""

    layout: Layout
    why_not_faster: str | None  # why `padding=auto` passed over a faster layout
    splits_sequences: bool  # a sequence may be split across microbatches
    decoder: DecoderChoice | None
    probe: Probe  # knows the model's attention and recurrent layers, for later checks


def find_image_run(job: "Job", source: ModelConfig, chat: ChatTokenizer) -> "ImageRun | None":
    """Return what the start-up check of images needs for the model at `source`, or None if it needs none.

    A run that skips the check refuses images from then on.
    """
    if not has_vision(job.model_config):
        return None
    if not job.may_see_images:
        chat.images.refusal = (
            "the rows that it read at the start have none, so the start-up check did not cover images. Give "
            "the first row an `images` column, which may be empty"
            if job.data.limits
            else "the run's data has none, so the start-up check did not cover them"
        )
        return None
    from padless.model.vision.self_check import ImageRun

    return ImageRun(source, chat, job.has_images)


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
    images: "ImageRun | None" = None,
) -> FastPaths:
    """Give a freshly loaded model the fastest kernels that match a reference. All ranks must call it.

    `keep_logits` lets the fused LM head keep its logits for the backward pass on a GPU, which is faster but
    takes memory. With `is_teacher`, the FlashAttention version stays as it was chosen for the policy, because
    it applies to the whole process.

    If `images` are required, whatever is wrong for them is rejected. If they are only possible, everything is
    chosen as for text, and a failed check of images makes the run refuse them.
    """
    device = checks.ranks.device
    with run_in_fp32(policy, device):
        probe = Probe(policy, device, max_length)
        if images:
            _add_image_probe(probe, checks, images)
        if is_teacher:
            select_kernels(probe, checks, dtype)
        else:
            use_built_in_flash()  # an earlier job of a sweep may have chosen another version
            select_kernels(probe, checks, dtype)
            select_flash_version(probe, checks, dtype)
        layout, why_not_faster = select_layout(probe, checks, padding, pad_id)
        splits_sequences = can_split_sequences(probe, checks, layout)
        check_images = partial(check_optional_images, probe, checks, layout, splits_sequences, dtype)
        if probe.images and not (probe.requires_images or checks.passes(IMAGES, check_images)):
            probe.images.refuse(checks.refused[IMAGES])
            probe.images = None
        if probe.images:
            layout = replace(layout, three_axis_positions=probe.images.three_axis_positions)
        decoder = select_decoder(probe, checks, layout, dtype) if decodes else None
    if policy.head and keep_logits and device.type == "cuda":
        policy.head = replace(policy.head, keeps_all_chunks=True)
    return FastPaths(layout, why_not_faster, splits_sequences, decoder, probe)


def _add_image_probe(probe: Probe, checks: FastPathChecks, run: "ImageRun") -> None:
    """Set `probe.images`. If the model cannot be run on images, stop the run or make it refuse them."""
    from padless.model.vision.self_check import ImageProbe

    def add() -> None:
        probe.images = ImageProbe(probe.policy, run, probe.device)

    if checks.passes(IMAGES, add):
        return
    if run.required:
        raise UserError(f"padless cannot show images to {run.source.name_or_path}: {checks.refused[IMAGES]}.")
    probe.images = None
    run.refuse(checks.refused[IMAGES])
