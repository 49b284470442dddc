"""What a run prints about itself: the start-up summary, and a completion before and after training."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.attention import current_flash_attention_impl

from padless.batch import Tokens
from padless.chat.readable import image_label
from padless.data.samplers import MixSampler
from padless.engines.interface import Request, Workload
from padless.engines.local.engine import LocalEngine
from padless.engines.local.select_decoder import PLAIN_DECODERS
from padless.images.identity import has_images, split_image_ids
from padless.kernels.attention import set_attn_implementation
from padless.kernels.segment_attention import VARLEN
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.model.blocks import has_experts
from padless.model.fsdp import ShardedModel
from padless.model.heads import Policy
from padless.model.lora.apply import adapted_fraction
from padless.model.multimodal import TRAINED_TOWER
from padless.model.select_kernels import CHUNKED_HEAD, NEWER_FLASH
from padless.rollout.episode import decode_completion
from padless.run.job import Job
from padless.run.models import COMPILED, Models
from padless.run.rollouts import RolloutManager

PREVIEW_TOKENS = 24


def startup_metadata(models: Models) -> dict[str, Any]:
    """Return the `run.json` entries that record the chosen padding layout, token budget and kernels."""
    spec = models.job.spec
    return {
        "layout": models.layout.name,
        "max_tokens": models.planner.max_tokens,
        "kernels": _list_kernels(models),
        "refused": models.checks.refused,
        "judged_by_reward": spec.needs_reward or not spec.has_rollouts,
    }


def summarise_run(
    job: Job, models: Models, rollouts: RolloutManager, num_steps: int | None
) -> dict[str, str]:
    """Return the table that is printed before the first step. `num_steps` is None if nothing is trained."""
    trains = num_steps is not None
    sizes = f"{len(job.data.train):,} examples, {len(job.data.eval or ()):,} held out"
    rows = {
        "model": _describe_model(models, trains),
        "vision": _describe_tower(models),
        "4 bits": models.quantization,
        "added": " ".join(job.cfg.model.add_tokens),
        "data": "\n".join([sizes, *describe_sources(job), *job.data.notes]),
        "sampler": None if num_steps is None else describe_sampler(job, num_steps),
        "optimizer": "\n".join(_describe_optimizers(models)),
        "layout": _describe_layout(models),
        "precision": _describe_precision(models, trains),
        "device": _describe_device(models),
        "teacher": "\n".join(f"{name}, in {teacher.layout.name}" for name, teacher in models.teachers),
        "memory": _describe_memory(models),
        "kernels": ", ".join(_list_kernels(models)),
        "not used": _describe_unused_paths(models),
        "rollout": _describe_rollouts(models, rollouts, trains),
        "engine": _describe_vllm(models),
        "environment": _describe_environments(rollouts, trains),
    }
    return {name: text for name, text in rows.items() if text}


def describe_sampler(job: Job, num_steps: int) -> str:
    return f"{job.sampler}, {job.cfg.train.batch_size} examples per step, {num_steps:,} steps"


def describe_sources(job: Job) -> list[str]:
    """Return a line for each dataset and evaluation set of a mix, with its size and its sampling share."""
    lines = []
    for name in filter(None, job.data_sources):
        num_train, num_held_out = len(job.data.sources.get(name, ())), len(job.data.sets.get(name, ()))
        parts = []
        if num_train:
            parts.append(f"{num_train:,} examples")
        if num_held_out:
            parts.append(f"{num_held_out:,} held out")
        if num_train and job.num_steps and isinstance(job.sampler, MixSampler):
            share = job.sampler.shares[name]
            epochs = share * job.sampler.size * (job.num_steps / len(job.sampler)) / num_train
            parts.append(f"{share:.1%} of the draws")
            if name not in job.data.limits:  # or else its size is unknown
                parts.append(f"{epochs:.2f} epochs")
        lines.append(f"{name}: {', '.join(parts)}")
    return lines


def _describe_model(models: Models, trains: bool) -> str:
    cfg, weights = models.cfg, models.policy.weights
    text = cfg.model.name_or_path
    num_trained = sum(x.numel() for name, x in weights.masters.items() if not name.startswith(TRAINED_TOWER))
    if cfg.lora.rank:
        method = ("rs" if cfg.lora.use_rslora else "") + ("DoRA" if cfg.lora.use_dora else "LoRA")
        text += f", {method} of rank {cfg.lora.rank} ({num_trained:,} trained)"
        text += f" on {adapted_fraction(weights.module.model):.1%} of the weights"
    elif cfg.model.freeze and trains:
        text += f", with {num_trained:,} of {weights.module.model.num_parameters():,} weights trained"
    if models.trained_tokens:
        text += f", and the rows of {' '.join(models.trained_tokens)}"
    if trains and models.job.routers:
        text += f"; {models.job.routers}"
    elif trains and has_experts(weights.module):
        text += "; no load-balancing loss"
    return text


def _describe_tower(models: Models) -> str | None:
    if not models.job.loads_tower:
        return None
    weights = list(models.image_features.tower.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    state = f"{trained:,} trained" if trained else "frozen (model.train_vision=true trains it)"
    return f"a tower of {sum(weight.numel() for weight in weights):,} weights, {state}"


def _describe_optimizers(models: Models) -> Iterator[str]:
    """Yield a line for each optimizer that is not plain AdamW."""
    for name, optimizer in models.optimizers.items():
        if optimizer.cfg.name != "adamw" or optimizer.cfg._target_:
            yield f"{name}: {optimizer}"


def _describe_precision(models: Models, trains: bool) -> str:
    if models.dtype == torch.float32:
        return "fp32"
    return "bf16, with fp32 master weights" if trains else "bf16"


def _describe_layout(models: Models) -> str:
    text, reason = models.layout.name, models.fast_paths.why_not_faster
    if models.cfg.padding.name == "auto":
        text += f" (auto; nothing faster, as {reason})" if reason else " (auto)"
    if not models.layout.pad_left:
        text += ", padded on the right"
    text += f"; microbatches of {models.planner}"
    has_default_budget = models.planner.max_tokens and not models.cfg.microbatch.max_tokens
    if models.gpu and has_default_budget and models.planner.max_tokens != models.gpu.token_budget:
        text += f", as {models.gpu.token_budget:,} did not fit"
    return text


def _describe_device(models: Models) -> str:
    ranks, weights = models.ranks, models.policy.weights
    text = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    if ranks.size > 1 or weights.sharded:
        text += f" x {ranks.size}, {'sharded by FSDP2' if weights.sharded else 'replicated'}"
    if isinstance(weights, ShardedModel) and weights.replicas > 1:
        text += f" in {weights.replicas} groups of {weights.shard_size}"
    return text


def _describe_memory(models: Models) -> str | None:
    if not models.gpu:
        return None
    if models.gpu.estimate.stays_gathered:
        return f"{models.gpu}; weights stay gathered in an update"
    return str(models.gpu)


def _list_kernels(models: Models) -> list[str]:
    policy = models.policy.weights.module
    kernels = [COMPILED] if policy.is_compiled else []
    newer_flash = NEWER_FLASH.get(current_flash_attention_impl() or "")
    if models.layout.name in DENSE_LAYOUTS:
        kernels.append(f"transformers' {policy.default_attention} attention")
    elif policy.attention == VARLEN and newer_flash:
        kernels.append(f"{policy.attention} on {newer_flash.name}")
    else:
        kernels.append(policy.attention)
    if models.job.spec.can_generate:
        kernels.append(CHUNKED_HEAD if policy.head else "full logits")
    if models.decoder:
        kernels += [models.decoder.name, *models.decoder.kernels]
    return kernels


def _describe_unused_paths(models: Models) -> str:
    """Return the start-up summary's lines on which optimisations are turned off, and why."""
    job = models.job
    paths_by_reason: dict[str, list[str]] = {}
    for path, reason in models.checks.refused.items():
        paths_by_reason.setdefault(reason, []).append(path)
    could_compile = models.gpu and job.num_steps and job.cfg.train.compile == "auto"
    if could_compile and not job.should_compile(True, models.ranks.size):
        reason = "the run is too short to repay compiling, which train.compile=true forces"
        paths_by_reason[reason] = [COMPILED]
    return "\n".join(f"{', '.join(paths)}: {reason}" for reason, paths in paths_by_reason.items())


def _describe_rollouts(models: Models, rollouts: RolloutManager, trains: bool) -> str | None:
    if not (models.decoder or models.vllm) or not all(
        entry.is_loaded for entry in rollouts.rewards_and_envs.values()
    ):
        return None
    cfg = rollouts.cfg
    group_size = cfg.rollout.group_size if trains else cfg.eval.samples
    max_new_tokens = cfg.rollout.max_new_tokens if trains else rollouts.job.eval_max_new_tokens
    rewards = []
    for name, entry in rollouts.rewards_and_envs.items():
        names = " + ".join(entry.rewards.weights) or "none"
        rewards.append(f"{names} on {name}" if name else names)
    return f"{group_size} per prompt, up to {max_new_tokens} tokens; reward {', '.join(rewards)}"


def _describe_vllm(models: Models) -> str | None:
    if not models.vllm:
        return None
    engine = models.cfg.engine
    text = f"vLLM at {', '.join(engine.urls)}"
    if engine.max_staleness:
        text += f"; up to {engine.max_staleness} {'step' if engine.max_staleness == 1 else 'steps'} ahead"
    return f"{text}\n{models.vllm.transfer}"


def _describe_environments(rollouts: RolloutManager, trains: bool) -> str:
    cfg, max_length, lines = rollouts.cfg, rollouts.job.train_max_length, []
    for name, entry in rollouts.rewards_and_envs.items():
        env = entry.source.env
        if not env.active:
            continue
        line = f"{env.path} ({env.name}), up to {env.max_turns} turns in {max_length:,} tokens"
        group_size = cfg.rollout.group_size if trains and not entry.source.is_eval_set else cfg.eval.samples
        if group_size > env.concurrency and entry.is_loaded and entry.rewards.reads_groups_of_instances:
            line += (
                f"; {group_size} instances at once, since a reward takes a whole group's as `environments`"
            )
        lines.append(f"{name}: {line}" if name else line)
    if any(entry.source.env.name == "agent" for entry in rollouts.rewards_and_envs.values()):
        lines.append("the run's model and sampling settings override those in an agent's calls")
    return "\n".join(lines)


def sample_preview(models: Models) -> tuple[str, str] | None:
    """Return one prompt and the start of its greedy completion, on the main rank. All ranks must call it.

    It uses transformers' `generate`, or for images the plain decoder, so it works in recipes that have no
    engine. If that fails for a model, there is no preview.
    """
    job, weights = models.job, models.policy.weights
    if not job.spec.can_generate:
        return None
    if weights.sharded and not job.generates_locally:
        return None  # a model that was sharded to fit may not fit on one GPU
    example = (job.data.eval or job.data.train)[0]
    if job.data_sources[example.source].env.active:
        return None  # the environment adds to the prompt, so the model never sees it alone
    sequence = example.sequences[0]
    # Raw text has no prompt but a BOS or one token, so the model continues the text's start.
    start = 0 if example.prompt else min(PREVIEW_TOKENS, len(sequence.tokens) // 2)
    prompt = sequence.tokens[: max(sequence.prompt_length, start)].tolist()
    if has_images(tokens := sequence.tokens[: len(prompt)]):
        return _preview_on_engine(models, tokens)
    with weights.unsharded() as policy:
        if weights.ranks.is_main:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                return job.chat.decode(prompt), _generate_greedily(job, policy, prompt, weights.ranks.device)
    return None


def _preview_on_engine(models: Models, prompt: Tokens) -> tuple[str, str] | None:
    job, chat = models.job, models.job.chat
    engine = models.engine if job.generates_locally else models.local_engine(PLAIN_DECODERS[1])
    assert isinstance(engine, LocalEngine)
    request = Request(
        prompt, 0, min(PREVIEW_TOKENS, job.cfg.rollout.max_new_tokens, job.max_length - len(prompt)), 0.0
    )
    with engine.session(Workload(1, len(prompt) + request.max_new_tokens)):
        if models.ranks.is_main:
            with suppress(Exception):
                engine.add_request(request)
                while engine.has_unfinished_requests:
                    engine.step()
    if not request.ids:
        return None
    text, (keys, indices) = chat.decode(prompt), split_image_ids(prompt[prompt < 0])
    for key in keys[indices == 0].tolist():
        text = text.replace(chat.images.shape(key).text, image_label(*chat.images.store[key].size), 1)
    return text, decode_completion(request.ids, chat, job.cfg.rollout.stop)


def _generate_greedily(job: Job, policy: Policy, prompt: list[int], device: torch.device) -> str:
    chat, ids = job.chat, torch.tensor([prompt], device=device)
    set_attn_implementation(policy.model, policy.default_attention)
    output = policy.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(PREVIEW_TOKENS, job.cfg.rollout.max_new_tokens, job.max_length - len(prompt)),
        eos_token_id=sorted(chat.stop_ids),
        pad_token_id=chat.pad_id,
        # The model's own generation config could sample, penalise repeats or start a compilation.
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        disable_compile=True,
    )
    return decode_completion(output[0, len(prompt) :].tolist(), chat, job.cfg.rollout.stop)
