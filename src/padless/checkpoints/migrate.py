"""Reads an older checkpoint's `model_files/`: the config and the tokenizer as transformers 5 saves them."""

import json
from pathlib import Path
from typing import Any

import torch

from padless.chat.tokenizer import load_tokenizer
from padless.checkpoints.config_edits import CONFIG, GENERATION_CONFIG, edit_json
from padless.checkpoints.model_files import ModelFiles, read_folder
from padless.config import ModelConfig
from padless.model.classifier import build_meta_classifier, is_classifier
from padless.model.loading import build_meta_model, load_config
from padless.model.stored_weights import TensorInfo


def older_model_files(folder: Path, source: ModelConfig | None, trust_remote_code: bool) -> ModelFiles:
    """The source's files with the run's changes, or without a `source`, the folder's own."""
    saved, files = ModelConfig(str(folder), trust_remote_code=trust_remote_code), read_folder(folder)
    model = build_meta_model(saved, config := load_config(saved))
    computed_in = getattr(torch, json.loads(files[CONFIG]).get("dtype") or "float32")
    if not source:
        with edit_json(files, CONFIG) as stored:  # a multimodal model's text part has none
            stored["architectures"] = stored.get("architectures") or [type(model).__name__]
        return ModelFiles(files, _default_entries(model), {}, computed_in)
    if is_classifier(config):
        model = build_meta_classifier(config, trust_remote_code)
    stop_ids = set(json.loads(files.get(GENERATION_CONFIG, b"{}")).get("eos_token_id", ()))
    return ModelFiles.of_source(source).edited(source, model, load_tokenizer(saved), stop_ids, computed_in)


def _default_entries(model: Any) -> dict[str, TensorInfo]:
    """Those that `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    distinct = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    tensors = {name: tensor.float() for name, tensor in model.state_dict().items() if name in distinct}
    return {key: TensorInfo.of(tensor) for key, tensor in revert_weight_conversion(model, tensors).items()}
