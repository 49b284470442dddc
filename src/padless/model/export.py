"""Trained tensors to a folder that `from_pretrained` opens."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.config import LoraConfig, ModelConfig
from padless.model.blocks import replace_parameters
from padless.model.loading import load_model
from padless.model.lora import add_lora


def export(trained: dict[str, Tensor], files: Path, source: ModelConfig, lora: LoraConfig, to: Path) -> None:
    """`files` holds the config, generation config and tokenizer. Under LoRA, `adapter/` goes beside `to`."""
    trained = {name.removeprefix("model."): tensor for name, tensor in trained.items()}
    if lora.rank:
        adapted = add_lora(model := load_model(source).float(), lora, seed=0)
        _fill(model, trained, frozen_ok=True)
        config = adapted.peft_config["default"]
        config.revision = source.revision
        local_base = Path(source.name_or_path)
        config.base_model_name_or_path = (
            str(local_base.resolve()) if local_base.is_dir() else source.name_or_path
        )
        _save(adapted, files, adapter_folder(to))
        model = _merge(adapted)
    else:
        from accelerate import init_empty_weights

        trust = {"trust_remote_code": source.trust_remote_code}
        with init_empty_weights(include_buffers=False):
            config = transformers.AutoConfig.from_pretrained(files, **trust)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **trust)
        model.tie_weights()
        _fill(model, trained, frozen_ok=False)
    model.generation_config = transformers.GenerationConfig.from_pretrained(files)
    _save(model, files, to)


def adapter_folder(model: Path) -> Path:
    return model.with_name("adapter" if model.name == "model" else f"{model.name}-adapter")


def _fill(model: nn.Module, trained: dict[str, Tensor], frozen_ok: bool) -> None:
    replace_parameters(model, lambda name, old: old if frozen_ok and not old.requires_grad else trained[name])
    model.load_state_dict(
        {name: trained[name] for name, _ in model.named_buffers() if name in trained}, False
    )


def _merge(adapted: Any) -> Any:
    model = adapted.get_base_model()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(parameter.requires_grad for end in ends for parameter in end.parameters()):
        # Training moved the embedding or the head without the other, so they are two matrices now.
        head = getattr(ends[1], "base_layer", ends[1])
        if type(head) is nn.Linear:
            head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def _save(model: Any, files: Path, to: Path) -> None:
    """All or nothing: `to` is never a half-written model."""
    partial = to.with_name(f".{to.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(files, partial, ignore=shutil.ignore_patterns("config.json"))
    model.save_pretrained(partial)
    shutil.rmtree(to, ignore_errors=True)
    partial.rename(to)
