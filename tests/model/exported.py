"""A stage of LoRA on a model that the run changes as it loads, and peft's reading of the adapter."""

import peft
import torch

from padless.chat.tokenizer import load_tokenizer
from padless.checkpoints.export import Exporter
from padless.checkpoints.model_files import ModelFiles
from padless.config import LoraConfig, ModelConfig
from padless.model.loading import load_model
from padless.model.lora.apply import add_lora
from padless.model.lora.token_rows import add_token_rows
from tests.model.test_adapters import logits, shaken


def exported(start, folder, rows=(), source=None, **settings):
    """Returns the logits of the model in training."""
    source, config = ModelConfig(str(start), **source or {}), LoraConfig(rank=2, **settings)
    add_lora(model := load_model(source), config, seed=1)
    add_token_rows(model, list(rows))
    shaken(model)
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
