"""Loads a teacher, and puts it through the checks that the policy had."""

from dataclasses import dataclass

import torch

from padless.config import ModelConfig
from padless.errors import UserError
from padless.kernels.select_kernels import (
    FastPathChecks,
    can_split_sequences,
    select_kernels,
    select_layout,
    select_nf4_kernel,
)
from padless.kernels.self_check import Probe
from padless.layout.inputs import Layout
from padless.model.blocks import run_in_fp32
from padless.model.heads import Policy
from padless.model.identity import describe_difference, identify_model
from padless.model.loading import is_quantized, load_model
from padless.model.vocabulary import resize_vocabulary
from padless.run.job import Job


@dataclass(frozen=True)
class CheckedTeacher:
    policy: Policy
    layout: Layout  # its own, since it may be of another family
    cuts: bool


def load_teacher(
    job: Job, source: ModelConfig, vocabulary: int, checks: FastPathChecks, dtype: torch.dtype
) -> CheckedTeacher:
    """Always a model of its own. `vocabulary` is the number of the student's logits."""
    cfg, device = job.cfg, checks.ranks.device
    one_is_quantised = is_quantized(cfg.model) != is_quantized(source)
    if not (
        cfg.eval_only
        or one_is_quantised
        or describe_difference(identify_model(cfg.model), identify_model(source))
    ):
        raise UserError(
            f"The teacher {source.name_or_path} has the student's own weights, so there is nothing to learn."
        )
    model = load_model(source)
    select_nf4_kernel(model, checks, dtype)
    resize_vocabulary(model, vocabulary)  # the token maps are equal, so only padding comes or goes
    policy = Policy(model, None, job.needs.temperature).requires_grad_(False)
    with run_in_fp32(policy, device):
        probe = Probe(policy, device, job.max_length)
        select_kernels(probe, checks, dtype)
        try:
            layout, _ = select_layout(probe, checks, cfg.padding.name, job.chat.pad_id)
        except UserError as error:
            raise UserError(f"The teacher {source.name_or_path}: {error}") from error
        return CheckedTeacher(policy, layout, can_split_sequences(probe, checks, layout))
