"""Models to send to a server, and what transformers and PEFT say that it should compute with them."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.engines.vllm.plain_client import PROMPT

TOLERANCE = 1e-3  # for a server in float32


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def save_changed(folder, base):
    model, generator = load(base), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = parameter.data + 0.3 * parameter.data.std() * noise
    model.save_pretrained(folder)
    return model


def save_adapter(folder, base, seed=0, rank=4):
    torch.manual_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(load(base), config).eval()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def distributions(model, ids, prompt=PROMPT, temperature=1.0):
    """Return the log-probs, `[len(ids), vocabulary]`, from one forward pass with no cache."""
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)


def logprobs(model, ids, prompt=PROMPT, temperature=1.0):
    return distributions(model, ids, prompt, temperature)[range(len(ids)), ids].tolist()


def gap(found, expected):
    return max(abs(a - b) for a, b in zip(found, expected, strict=True))


def gap_to(model, choice, prompt=PROMPT, temperature=1.0):
    """Return how far the log-probs of a server's completion are from `model`'s."""
    return gap(
        choice["logprobs"]["token_logprobs"], logprobs(model, choice["token_ids"], prompt, temperature)
    )
