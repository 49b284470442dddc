"""The reply that a run shows from before and after training."""

import warnings
from contextlib import suppress

import torch

from padless.model.attention import use_attention
from padless.model.scorers import Policy
from padless.model.weights import Weights
from padless.rollout.play import text_of
from padless.run.job import Job

SHOWN_TOKENS = 24


def preview(job: Job, weights: Weights[Policy]) -> tuple[str, str] | None:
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
    with weights.whole() as policy:
        if weights.ranks.is_main:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                return job.chat.decode(prompt), _greedy(job, policy, prompt, weights.ranks.device)
    return None


def _greedy(job: Job, policy: Policy, prompt: list[int], device: torch.device) -> str:
    chat, ids = job.chat, torch.tensor([prompt], device=device)
    use_attention(policy.model, policy.stock_attention)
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
    return text_of(output[0, len(prompt) :].tolist(), chat, job.cfg.rollout.stop)
