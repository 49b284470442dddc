"""Everything in an exported model's folder except the trained tensors.

Checkpoints keep it as `model_files/`.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from padless.chat.tokenizer import load_tokenizer
from padless.checkpoints import config_edits
from padless.checkpoints.export_adapter import AdaptedTowers, merge_tower_adapters
from padless.checkpoints.source_files import Files, allow_pushing, read_source_files
from padless.config import ModelConfig
from padless.model.classifier import build_meta_classifier
from padless.model.loading import build_meta_model, load_config
from padless.model.source import adapter_stack, find_file, read_json, tokenizer_source
from padless.model.stored_weights import (
    StateDict,
    TensorInfo,
    WeightKeys,
    read_source_tensors,
    read_tensor_infos,
    save_safetensors,
)

# These two files exist in a checkpoint, and not in an export.
MANIFEST, UNLOADED = "manifest.json", "unloaded.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    """The files and untrained tensors that an export takes from the model that the run started from."""

    files: Files  # the source's configs, tokenizer and side files, edited where the run changed them
    tensor_infos: dict[str, TensorInfo]  # by key, how the source stores each tensor
    unloaded: StateDict  # the tensors that the run did not load: towers, or multi-token prediction layers
    compute_dtype: torch.dtype = torch.float32

    @classmethod
    def from_source(cls, source: ModelConfig, with_tensors: bool = True) -> "ModelFiles":
        """Read a source's files, and with `with_tensors` its unloaded tensors. Quantisation is dropped."""
        files = read_source_files(source)
        config_edits.set_quantization(files, None)
        with config_edits.edit_json(files, config_edits.CONFIG) as config:
            config.pop("transformers_weights", None)  # an export's weight files have the usual names
        model_files = cls(files, read_tensor_infos(adapter_stack(source)[0]), {})
        keys = model_files._keys(source)
        keys.require_backbone(source.name_or_path)
        if not with_tensors:
            return model_files
        return model_files.read_unloaded(source, merge_tower_adapters(source), keys)

    def read_unloaded(
        self, source: ModelConfig, towers: AdaptedTowers, keys: WeightKeys | None = None
    ) -> "ModelFiles":
        """Return a copy with `unloaded` read from the source, and the changes in `towers` applied.

        Pass the source's `keys` if they are at hand, since computing them builds a model.
        """
        unloaded = read_source_tensors(adapter_stack(source)[0], (keys or self._keys(source)).unloaded)
        if towers.tensors:
            # The whole model is converted, since one key may hold the tensors of several modules.
            merged = WeightKeys(towers.model, self.tensor_infos).to_stored_keys(towers.model.state_dict())
            for key in unloaded.keys() & merged.keys():
                if not merged[key].equal(unloaded[key].float()):
                    unloaded[key] = merged[key]
        return replace(self, unloaded=unloaded)

    def _keys(self, source: ModelConfig) -> WeightKeys:
        return WeightKeys(build_meta_model(source, load_config(source)), self.tensor_infos)

    def apply_run_changes(
        self, source: ModelConfig, model: Any, tokenizer: Any, stop_ids: set[int], dtype: torch.dtype
    ) -> "ModelFiles":
        """Return a copy edited to match a run's vocabulary, tokenizer, stop tokens and head.

        `model` is the run's language model or reward model, and `dtype` is its compute dtype.
        """
        files, config = dict(self.files), load_config(source)
        config_edits.set_embeddings(files, build_meta_model(source, config).config, model.config)
        origin = replace(tokenizer_source(source), add_tokens=[])
        original = load_tokenizer(origin)
        for name in original.vocab_files_names.values():  # a tokenizer class may name its own
            if name not in files and (file := find_file(origin, name)):
                files[name] = file.read_bytes()
            allow_pushing(files, name)
        config_edits.set_tokenizer(files, original, tokenizer)
        if model.can_generate():
            generation = read_json(adapter_stack(source)[0], config_edits.GENERATION_CONFIG)
            generation = generation or json.loads(model.generation_config.to_json_string())
            config_edits.add_stop_ids(files, stop_ids, generation, model.config)
        else:
            classifier = build_meta_classifier(config, source.trust_remote_code)
            config_edits.set_reward_head(files, type(classifier).__name__, tokenizer.pad_token_id)
        return replace(self, files=files, compute_dtype=dtype)

    @classmethod
    def read(cls, folder: Path) -> "ModelFiles":
        """Read a checkpoint's `model_files/` folder."""
        files = read_folder(folder)
        manifest = json.loads(files.pop(MANIFEST))
        infos = {key: TensorInfo(**info) for key, info in manifest["keys"].items()}
        unloaded = load_file(folder / UNLOADED) if (folder / UNLOADED).exists() else {}
        return cls(files, infos, unloaded, getattr(torch, manifest["computed_in"]))

    def write(self, folder: Path) -> None:
        """Write a checkpoint's `model_files/` folder."""
        keys = {key: asdict(info) for key, info in self.tensor_infos.items()}
        manifest = {"computed_in": str(self.compute_dtype).removeprefix("torch."), "keys": keys}
        write_files(self.files | {MANIFEST: json.dumps(manifest).encode()}, folder)
        if self.unloaded:
            save_safetensors(self.unloaded, folder / UNLOADED)


def read_folder(folder: Path) -> Files:
    """Read all files under a folder into memory, except the unloaded tensors."""
    found = (file for file in folder.rglob("*") if file.is_file() and file.name != UNLOADED)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
