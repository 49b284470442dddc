"""What a model's name points to: a folder or a Hub repository, holding a model or an adapter."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from padless.config import ModelConfig
from padless.errors import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
NF4_BASE = "nf4_base"  # the folder, inside an adapter's, of the base as its run quantised it
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
# In the order that transformers and peft try them.
_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def find_file(source: ModelConfig, name: str) -> Path | None:
    """One of the source's files, downloaded if need be. Offline, only the cache is asked."""
    from transformers.utils import cached_file

    place = source.name_or_path
    if _is_lost(place):
        raise UserError(f"The model folder {Path(place).absolute()} does not exist.")
    with explain_load_errors(source):
        path = cached_file(place, name, revision=source.revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def read_json(source: ModelConfig, name: str) -> dict[str, Any] | None:
    file = find_file(source, name)
    try:
        return json.loads(file.read_bytes()) if file else None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error


def adapter_stack(source: ModelConfig) -> list[ModelConfig]:
    """The whole model, then each adapter on top of it. The last is `source`."""
    layers = [source]
    while (adapter := read_json(top := layers[0], ADAPTER_CONFIG)) is not None:
        name = top.base or adapter.get("base_model_name_or_path")
        if not top.base and (inside := Path(top.name_or_path, NF4_BASE)).is_dir():
            name = str(inside.resolve())  # wherever the folder has gone since
        if not name or name in (layer.name_or_path for layer in layers):
            raise UserError(f"The adapter {top.name_or_path} does not name its base. Give model.base.")
        if _is_lost(name):
            raise UserError(
                f"The base of the adapter {top.name_or_path}, {name}, does not exist. Give model.base."
            )
        revision = top.base_revision or (None if top.base else adapter.get("revision"))
        layers.insert(0, replace(top, name_or_path=name, revision=revision, base=None, base_revision=None))
    if len(layers) == 1 and (source.base or source.base_revision):
        raise UserError(f"model.base is for an adapter, and {source.name_or_path} is not one.")
    return layers


def tokenizer_source(source: ModelConfig) -> ModelConfig:
    """An adapter with no tokenizer beside it has its base's."""
    base, *adapters = adapter_stack(source)
    with_one = (
        each for each in reversed(adapters) if any(find_file(each, name) for name in _TOKENIZER_FILES)
    )
    return next(with_one, base)


def weight_files(source: ModelConfig) -> list[Path]:
    """Of a whole model, or of an adapter alone. They are downloaded if need be."""
    from transformers.utils.hub import get_checkpoint_shard_files

    names: tuple[str, ...] = _ADAPTER_FILES if find_file(source, ADAPTER_CONFIG) else _MODEL_FILES
    if names == _MODEL_FILES and (
        own := (read_json(source, "config.json") or {}).get("transformers_weights")
    ):
        names = (own,)
    for name in names:
        if file := find_file(source, name):
            if not name.endswith(".index.json"):
                return [file]
            shards, _ = get_checkpoint_shard_files(source.name_or_path, str(file), revision=source.revision)
            return [Path(shard) for shard in shards]
    raise UserError(f"Cannot load the model {source.name_or_path}: found no {names[0]} there.")


def _is_lost(name: str) -> bool:
    """Neither a folder nor, by its form, a name on the Hub."""
    return (name.startswith(("/", ".", "~")) or name.count("/") > 1) and not Path(name).is_dir()


@contextmanager
def explain_load_errors(source: ModelConfig) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = first_line(error)
        if "trust_remote_code" in str(error):
            reason = "it needs its own code. If you trust that code, pass model.trust_remote_code=true."
        raise UserError(f"Cannot load the model {source.name_or_path}: {reason}") from error


MERGED_ONTO_NF4 = {"merged_onto": "nf4"}  # in the safetensors metadata of a QLoRA run's model


def adapter_folder_for(model: Path) -> Path:
    return model.with_name("adapter" if model.name == "model" else f"{model.name}-adapter")
