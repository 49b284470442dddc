"""The resolved choices, as shown before the first step."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch.nn.attention import current_flash_attention_impl

from padless.config.sources import DataSource
from padless.kernels.attention import set_attn_implementation
from padless.kernels.segment_attention import VARLEN
from padless.kernels.select_kernels import CHUNKED_HEAD, NEWER_FLASH
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.model.blocks import has_experts
from padless.model.heads import Policy
from padless.model.lora.apply import adapted_fraction
from padless.parallel.fsdp import ParallelModel, ShardedModel
from padless.rollout.episode import decode_completion
from padless.run.compiling import COMPILED
from padless.run.job import Job
from padless.run.models import Models
from padless.run.rollouts import RolloutManager


def choices(models: Models) -> dict[str, Any]:
    """What the start-up checks settled, for `run.json`."""
    needs = models.job.needs
    return {
        "layout": models.layout.name,
        "max_tokens": models.planner.max_tokens,
        "kernels": _kernels(models),
        "refused": models.checks.refused,
        "judged_by_reward": needs.from_rewards or not needs.rollouts,
    }


def summarise(job: Job, models: Models, rollouts: RolloutManager, steps: int = 0) -> dict[str, str]:
    cfg, ranks, weights = job.cfg, models.ranks, models.policy.weights
    layout = models.layout.name
    if cfg.padding.name == "auto":
        layout += f" (auto{f'; nothing faster, as {why}' if (why := models.why_not_faster) else ''})"
    if not models.layout.pad_left:
        layout += ", padded on the right"
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    if ranks.size > 1 or weights.sharded:
        device += f" x {ranks.size}, {'sharded by FSDP2' if weights.sharded else 'replicated'}"
    if isinstance(weights, ShardedModel) and weights.replicas > 1:
        device += f" in {weights.replicas} groups of {weights.shard_size}"

    model = cfg.model.name_or_path
    if cfg.lora.rank and weights.masters:
        trained = sum(master.numel() for master in weights.masters.values())
        model += f", LoRA of rank {cfg.lora.rank} ({trained:,} trained)"
        model += f" on {adapted_fraction(weights.module.model):.1%} of the weights"
    if models.trained_tokens:
        model += f", and the rows of {' '.join(models.trained_tokens)}"
    if job.routers:
        model += f"; {job.routers}"
    elif has_experts(weights.module) and not cfg.eval_only:
        model += "; no load-balancing loss"
    sizes = f"{len(job.data.train):,} examples, {len(job.data.eval or ()):,} held out"
    microbatches = f"microbatches of {models.planner}"
    if (
        (gpu := models.gpu)
        and not cfg.microbatch.max_tokens
        and models.planner.max_tokens not in (None, gpu.token_budget)
    ):
        microbatches += f", as {gpu.token_budget:,} did not fit"
    facts = {
        "model": model,
        **models.changes,
        "data": "\n".join([sizes, *job.parts_in_words(), *job.data.notes]),
        "sampler": f"{job.sampler}, {cfg.train.batch_size} a step, {steps:,} steps",
        "layout": f"{layout}; {microbatches}",
        "precision": "fp32" if models.dtype == torch.float32 else "bf16, with fp32 master weights",
        "device": device,
    }
    if models.teachers:
        facts["teacher"] = "\n".join(f"{name}, in {each.layout.name}" for name, each in models.teachers)
    if gpu:
        facts["memory"] = (
            f"{gpu}; weights stay gathered in an update" if gpu.footprint.stays_gathered else str(gpu)
        )
    facts["kernels"] = ", ".join(_kernels(models))
    by_reason: dict[str, list[str]] = {}
    for path, reason in models.checks.refused.items():
        by_reason.setdefault(reason, []).append(path)
    if models.compiling.is_too_short:
        by_reason["the run is too short to repay compiling, which train.compile=true forces"] = [COMPILED]
    if by_reason:
        facts["not used"] = "\n".join(f"{', '.join(paths)}: {reason}" for reason, paths in by_reason.items())
    if rollouts.is_loaded and (models.decoder or models.servers):
        samples = cfg.eval.samples if cfg.eval_only else cfg.rollout.group_size
        limit = rollouts.job.eval_new_tokens if cfg.eval_only else cfg.rollout.max_new_tokens
        rewards = [
            " + ".join(task.rewards.weights or ["none"]) + f" on {name}" * bool(name)
            for name, task in rollouts.tasks.items()
        ]
        facts["rollout"] = f"{samples} a prompt, up to {limit} tokens; reward {', '.join(rewards)}"
    if models.servers:
        ahead = f"; up to {n} step{'s' * (n > 1)} ahead" if (n := cfg.engine.max_staleness) else ""
        facts["engine"] = f"vLLM at {', '.join(cfg.engine.urls)}; {models.servers.transfer}{ahead}"
    if played := [part for part in job.parts.values() if part.env.active]:
        facts["environment"] = "\n".join(
            f"{part.name}: " * bool(part.name)
            + f"{part.env.path} ({part.env.name}), up to {part.env.max_turns} turns in {job.room:,} tokens"
            + _whole_groups(rollouts, part)
            for part in played
        )
    if cfg.eval_only:
        del facts["sampler"]
    return facts


def _kernels(models: Models) -> list[str]:
    policy, decoder = models.policy.weights.module, models.decoder
    dense = models.layout.name in DENSE_LAYOUTS
    attention = f"transformers' {policy.default_attention} attention" if dense else policy.attention
    kernels = [COMPILED] if policy.is_compiled else []
    newer = NEWER_FLASH.get(current_flash_attention_impl() or "") if attention == VARLEN else None
    kernels.append(f"{attention} on {newer.name}" if newer else attention)
    if not models.job.needs.can_generate:
        return kernels
    kernels.append(CHUNKED_HEAD if policy.head else "full logits")
    return [*kernels, decoder.name, *decoder.kernels] if decoder else kernels


def _whole_groups(rollouts: RolloutManager, part: DataSource) -> str:
    cfg, task = rollouts.cfg, rollouts.tasks[part.name]
    samples = cfg.eval.samples if cfg.eval_only or part.is_eval_set else cfg.rollout.group_size
    if samples <= part.env.concurrency or not (task.is_loaded and task.rewards.reads_groups_of_instances):
        return ""
    return f"; {samples} instances at once, since a reward takes a whole group's as `environments`"


# MERGED: The reply that a run shows from before and after training.

SHOWN_TOKENS = 24


def preview(job: Job, weights: ParallelModel[Policy]) -> tuple[str, str] | None:
    """Collective. On the main rank, one prompt and the start of its greedy completion.

    It uses transformers' `generate`, so it needs no decoder. A model that fails there shows nothing.
    """
    if not job.needs.can_generate:
        return None
    if weights.sharded and not job.generates:
        return None  # a model that was sharded to fit may not fit whole
    example = (job.data.eval or job.data.train)[0]
    if job.parts[example.source].env.active:
        return None  # the prompt alone is not what the model is shown
    sequence = example.sequences[0]
    prompt = sequence.tokens[: sequence.prompt_length].tolist()
    with weights.unsharded() as policy:
        if weights.ranks.is_main:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                return job.chat.decode(prompt), _greedy(job, policy, prompt, weights.ranks.device)
    return None


def _greedy(job: Job, policy: Policy, prompt: list[int], device: torch.device) -> str:
    chat, ids = job.chat, torch.tensor([prompt], device=device)
    set_attn_implementation(policy.model, policy.default_attention)
    output = policy.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(SHOWN_TOKENS, job.cfg.rollout.max_new_tokens, job.max_length - len(prompt)),
        eos_token_id=sorted(chat.stop_ids),
        pad_token_id=chat.pad_id,
        # A model's own generation settings would hide what it has learnt, or compile it.
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        disable_compile=True,
    )
    return decode_completion(output[0, len(prompt) :].tolist(), chat, job.cfg.rollout.stop)
