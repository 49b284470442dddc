"""Finds the files of a model or a peft adapter, in a local folder or a Hub repository.

A `source` argument is the `ModelConfig` that says where the model is.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from padless.config import ModelConfig
from padless.errors import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
NF4_BASE = "nf4_base"  # a subfolder of a QLoRA adapter, with the base model as the run quantised it
MERGED_ONTO_NF4 = {"merged_onto": "nf4"}  # safetensors metadata that marks a QLoRA run's merged model
# The names of weight files, in the order in which transformers and peft look for them.
_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def find_file(source: ModelConfig, name: str) -> Path | None:
    """Return the local path of the file `name` of the model at `source`, or None if it has no such file.

    A Hub file is downloaded if needed. Offline, only the cache is searched.
    """
    from transformers.utils import cached_file

    location = source.name_or_path
    if _is_missing_folder(location):
        raise UserError(f"The model folder {Path(location).absolute()} does not exist.")
    with explain_load_errors(source):
        path = cached_file(
            location, name, revision=source.revision, _raise_exceptions_for_missing_entries=False
        )
    return Path(path) if path else None


def read_json(source: ModelConfig, name: str) -> dict[str, Any] | None:
    """Return the parsed JSON file `name` of the model at `source`, or None if it has no such file."""
    file = find_file(source, name)
    try:
        return json.loads(file.read_bytes()) if file else None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error


def adapter_stack(source: ModelConfig) -> list[ModelConfig]:
    """Return a `ModelConfig` for the base model, followed by one for each adapter on top of it.

    The last entry is `source` itself, and the only one if `source` is not an adapter.
    """
    stack, base_key = [source], source.key("base")
    while (adapter := read_json(top := stack[0], ADAPTER_CONFIG)) is not None:
        name = top.base or adapter.get("base_model_name_or_path")
        if not top.base and (nf4_base := Path(top.name_or_path, NF4_BASE)).is_dir():
            name = str(nf4_base.resolve())  # the stored path is stale if the adapter has moved
        if not name or name in (entry.name_or_path for entry in stack):
            raise UserError(
                f"The adapter {top.name_or_path} does not name its base model. Set {base_key} to that "
                "model's path or Hub id."
            )
        if _is_missing_folder(name):
            raise UserError(
                f"The base model of the adapter {top.name_or_path}, {name}, does not exist. Set {base_key} "
                "to that model's path or Hub id."
            )
        revision = top.base_revision or (None if top.base else adapter.get("revision"))
        stack.insert(0, replace(top, name_or_path=name, revision=revision, base=None, base_revision=None))
    if len(stack) == 1 and (source.base or source.base_revision):
        raise UserError(
            f"{base_key} applies only to a peft adapter, and {source.name_or_path} is not one. Leave it out."
        )
    return stack


def tokenizer_source(source: ModelConfig) -> ModelConfig:
    """Return where to load the tokenizer from: the topmost adapter that has one, or else the base model."""
    return _topmost_with(source, "tokenizer_config.json", "tokenizer.json")


def processor_source(source: ModelConfig) -> ModelConfig:
    """Return where to load the image processor from: the topmost adapter that has one, or the base model."""
    return _topmost_with(source, *PROCESSOR_FILES)


def _topmost_with(source: ModelConfig, *names: str) -> ModelConfig:
    base, *adapters = adapter_stack(source)
    for adapter in reversed(adapters):
        if any(find_file(adapter, name) for name in names):
            return adapter
    return base


def weight_files(source: ModelConfig) -> list[Path]:
    """Return the weight files of a model, or of an adapter without its base, downloading them if needed."""
    from transformers.utils.hub import get_checkpoint_shard_files

    names: tuple[str, ...] = _MODEL_FILES
    if find_file(source, ADAPTER_CONFIG):
        names = _ADAPTER_FILES
    elif custom_name := (read_json(source, "config.json") or {}).get("transformers_weights"):
        names = (custom_name,)
    for name in names:
        if file := find_file(source, name):
            if not name.endswith(".index.json"):
                return [file]
            shards, _ = get_checkpoint_shard_files(source.name_or_path, str(file), revision=source.revision)
            return [Path(shard) for shard in shards]
    raise UserError(f"Cannot load the model {source.name_or_path}: found no {names[0]} there.")


def copy_without_quantization(config: Any) -> Any:
    """Return a copy of a transformers config without its `quantization_config`."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    return config


def _is_missing_folder(name: str) -> bool:
    """Return whether `name` can only be a local path, not a Hub id, and that folder does not exist."""
    return (name.startswith(("/", ".", "~")) or name.count("/") > 1) and not Path(name).is_dir()


@contextmanager
def explain_load_errors(source: ModelConfig) -> Iterator[None]:
    """Turn errors from reading a model's files into a `UserError` that names the model."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = first_line(error)
        if "trust_remote_code" in str(error):
            key = source.key("trust_remote_code")
            reason = f"it needs its own code. If you trust that code, pass {key}=true."
        raise UserError(f"Cannot load the model {source.name_or_path}: {reason}") from error


def adapter_folder_for(model: Path) -> Path:
    """Return the folder in which an export puts the LoRA adapter, given that of the merged model."""
    return model.with_name("adapter" if model.name == "model" else f"{model.name}-adapter")
