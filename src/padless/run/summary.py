"""The resolved choices, as shown before the first step."""

import torch

from padless.job import Job
from padless.run.models import Models


def summarise(job: Job, models: Models) -> dict[str, str]:
    cfg, ranks, weights = job.cfg, models.ranks, models.policy.weights
    layout = models.layout.name
    if cfg.padding.name == "auto":
        layout += f" (auto{f'; nothing faster, as {why}' if (why := models.why_not_faster) else ''})"
    if not models.layout.pad_left:
        layout += ", padded on the right"
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    if ranks.size > 1 or weights.sharded:
        device += f" x {ranks.size}, {'sharded by FSDP2' if weights.sharded else 'replicated'}"

    model = cfg.model.name_or_path
    if cfg.lora.rank and weights.masters:
        model += (
            f", LoRA of rank {cfg.lora.rank} ({sum(m.numel() for m in weights.masters.values()):,} trained)"
        )
    if hasattr(job.model_config.get_text_config(), "output_router_logits"):
        model += "; no router loss, as it would depend on the microbatch"
    sizes = f"{len(job.data.train):,} examples, {len(job.data.eval or ()):,} held out"
    facts = {
        "model": model,
        "data": "\n".join([sizes, *job.data.notes]),
        "sampler": f"{job.sampler}, {cfg.train.batch_size} a step, {job.steps:,} steps",
        "layout": f"{layout}; microbatches of {models.planner}",
        "precision": "fp32" if models.dtype == torch.float32 else "bf16, with fp32 master weights",
        "device": device,
    }
    if job.kind == "prompts" or cfg.eval_only:
        samples = cfg.eval.samples if cfg.eval_only else cfg.rollout.group_size
        facts["rollout"] = (
            f"{samples} a prompt, up to {cfg.rollout.max_new_tokens} tokens, "
            f"{models.generator.decoder.name} decoder; reward {' + '.join(cfg.reward.weights)}"
        )
    if cfg.eval_only:
        del facts["sampler"]
    return facts
