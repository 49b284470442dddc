"""Helpers that build model folders as their makers release them, and export one without a run."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from padless.chat.tokenizer import load_chat_tokenizer
from padless.checkpoints.export import Exporter
from padless.checkpoints.model_files import ModelFiles
from padless.config import DataConfig, LoraConfig
from padless.model.loading import load_model
from padless.model.source import tokenizer_source
from tests.tiny import SHAPE, VOCABULARY, tiny_tokenizer

TEXT = SHAPE | {"vocab_size": VOCABULARY, "initializer_range": 0.2, "eos_token_id": 0, "head_dim": 8}
QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"num_position_embeddings": 16, "patch_size": 2}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 4, "patch_size": 2}
LLAMA4_VISION = {key: PIXTRAL[key] for key in PIXTRAL.keys() - {"model_type", "head_dim"}}
LLAMA4_VISION |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSTACK = QWEN_VISION | {"deepstack_visual_indexes": [0]}


def save_multimodal(folder, family):
    text, vision = {
        "mistral3": (TEXT | {"model_type": "mistral"}, PIXTRAL),
        "qwen3_vl": (TEXT | QWEN_ROPE, DEEPSTACK),
        "qwen3_vl_moe": (TEXT | QWEN_ROPE | EXPERTS, DEEPSTACK),
        "qwen3_5": (TEXT | QWEN_ROPE | {"head_dim": 32, "layer_types": ["full_attention"] * 2}, QWEN_VISION),
        "llama4": (TEXT | {"intermediate_size_mlp": 32, "num_local_experts": 2}, LLAMA4_VISION),
    }[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=dict(text), vision_config=dict(vision))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def stored(folder):
    """Read all of a folder's tensors, through its index if it has one."""
    if not (index := folder / "model.safetensors.index.json").exists():
        return load_file(folder / "model.safetensors")
    return {key: load_file(folder / file)[key] for key, file in read(index)["weight_map"].items()}


def restore(folder, change):
    tensors = change({key: tensor.clone() for key, tensor in stored(folder).items()})
    save_file(
        {key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def read(file):
    return json.loads(file.read_text())


def edit(file, without=(), **values):
    file.write_text(
        json.dumps({key: value for key, value in read(file).items() if key not in without} | values)
    )


def export_doubled(source, to, dtype=torch.float32, **data):
    """Export as if training had doubled every weight, passing the files through a checkpoint's folder."""
    model, chat = load_model(source), load_chat_tokenizer(tokenizer_source(source), DataConfig(**data))
    files = ModelFiles.from_source(source).apply_run_changes(
        source, model, chat.tokenizer, set(chat.stop_ids), dtype
    )
    files.write(to.with_name("model_files"))
    trained = {f"model.{name}": 2 * tensor for name, tensor in model.state_dict().items()}
    Exporter(ModelFiles.read(to.with_name("model_files")), source, None, LoraConfig(0), dtype).export_policy(
        trained, to
    )
    return to
