"""Helpers that make, export and load LoRA adapters, with padless and with plain peft."""

from functools import partial

import peft
import torch
from transformers import AutoModelForCausalLM

from padless.chat.tokenizer import load_tokenizer
from padless.checkpoints.export import Exporter
from padless.checkpoints.export_command import export_folders
from padless.checkpoints.model_files import ModelFiles
from padless.config import LoraConfig, ModelConfig
from padless.model.loading import load_model
from padless.model.lora.apply import add_lora
from padless.model.lora.token_rows import add_token_rows

IDS = torch.tensor([[0, 1, 2, *range(40, 52), 0, 1]])
same = partial(torch.testing.assert_close, atol=2e-4, rtol=0)
lora = partial(
    peft.LoraConfig, r=3, lora_alpha=5, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"
)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS, use_cache=False).logits


def perturb(model):
    """Add noise to the trainable parameters, as if they had been trained."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_peft_adapter(base, folder, config, vocabulary=None, model_class=AutoModelForCausalLM, **saving):
    """Save an adapter as another trainer would, and return its logits."""
    model = model_class.from_pretrained(base, attn_implementation="eager")
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    adapted = perturb(peft.get_peft_model(model, config))
    adapted.save_pretrained(folder, **saving)
    return logits(adapted)


def exported(start, folder, rows=(), source=None, **settings):
    """Add LoRA to `start`, perturb and export it, and return the logits before the export."""
    source, config = ModelConfig(str(start), **source or {}), LoraConfig(rank=2, **settings)
    add_lora(model := load_model(source), config, seed=1)
    add_token_rows(model, list(rows))
    perturb(model)
    trained = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    files = ModelFiles.from_source(source)
    if source.add_tokens:
        files = files.apply_run_changes(source, model, load_tokenizer(source), set(), torch.float32)
    Exporter(files, source, None, config, torch.float32).export_policy(trained, folder / "model")
    return logits(model)


def with_peft(adapter, auto=peft.AutoPeftModelForCausalLM, **options):
    model = auto.from_pretrained(adapter, **options)
    for layer in model.modules():
        vars(layer)["support_avx512bf16_for_cpu"] = False  # or bitsandbytes would compute in bf16
    return model


def export_checkpoint(path, to, base=None):
    """Export as `padless export` does, without a model card, and return the model's folder."""
    return export_folders(path, to, trust_remote_code=False, base=base)[0]
