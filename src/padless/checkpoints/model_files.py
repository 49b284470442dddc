"""An exported model's folder, but for the trained tensors. Each checkpoint holds it as `model_files/`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from padless.chat.tokenizer import load_tokenizer
from padless.checkpoints import config_edits
from padless.checkpoints.export_adapter import adapted_towers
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

# In a checkpoint only.
MANIFEST, UNLOADED = "manifest.json", "unloaded.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    files: Files  # the source's configs, tokenizer and side files, edited where the run changed them
    entries: dict[str, TensorInfo]  # the source's keys
    unloaded: (
        StateDict  # its tensors that the run did not load: a vision tower, or multi-token prediction layers
    )
    computed_in: torch.dtype = torch.float32  # the run's precision

    @classmethod
    def from_source(cls, source: ModelConfig, with_tensors: bool = True) -> "ModelFiles":
        """Quantised weights count as dequantised."""
        config_edits.set_quantization(files := read_source_files(source), None)
        with config_edits.edit_json(files, config_edits.CONFIG) as config:
            config.pop("transformers_weights", None)  # our weights' files have the usual names
        found = cls(files, read_tensor_infos(adapter_stack(source)[0]), {})
        (keys := found._keys(source)).require_backbone(source.name_or_path)
        return found.with_tensors(source, keys) if with_tensors else found

    def with_tensors(self, source: ModelConfig, keys: WeightKeys | None = None) -> "ModelFiles":
        """`keys` are the source's, if they are at hand: mapping them builds a model and renames every key."""
        unloaded = read_source_tensors(adapter_stack(source)[0], (keys or self._keys(source)).unloaded)
        whole, adapted = adapted_towers(source)
        if adapted:
            # All of the model goes in, since one key may hold the tensors of several modules.
            stored = WeightKeys(whole, self.entries).to_stored_keys(whole.state_dict())
            unloaded |= {
                k: stored[k] for k, t in unloaded.items() if k in stored and not stored[k].equal(t.float())
            }
        return replace(self, unloaded=unloaded)

    def _keys(self, source: ModelConfig) -> WeightKeys:
        return WeightKeys(build_meta_model(source, load_config(source)), self.entries)

    def apply_run_changes(
        self, source: ModelConfig, model: Any, tokenizer: Any, stop_ids: set[int], dtype: torch.dtype
    ) -> "ModelFiles":
        """For a run's `model`, which is a language model or a reward model, computing in `dtype`."""
        files, config = dict(self.files), load_config(source)
        config_edits.set_embeddings(files, build_meta_model(source, config).config, model.config)
        origin = replace(tokenizer_source(source), add_tokens=[])
        untouched = load_tokenizer(origin)
        for name in untouched.vocab_files_names.values():  # a tokenizer class may name its own
            if name not in files and (file := find_file(origin, name)):
                files[name] = file.read_bytes()
            allow_pushing(files, name)
        config_edits.set_tokenizer(files, untouched, tokenizer)
        if model.can_generate():
            generation = read_json(adapter_stack(source)[0], config_edits.GENERATION_CONFIG)
            generation = generation or json.loads(model.generation_config.to_json_string())
            config_edits.add_stop_ids(files, stop_ids, generation, model.config)
        else:
            classifier = build_meta_classifier(config, source.trust_remote_code)
            config_edits.set_reward_head(files, type(classifier).__name__, tokenizer.pad_token_id)
        return replace(self, files=files, computed_in=dtype)

    @classmethod
    def read(cls, folder: Path) -> "ModelFiles":
        files = read_folder(folder)
        manifest = json.loads(files.pop(MANIFEST))
        entries = {key: TensorInfo(**entry) for key, entry in manifest["keys"].items()}
        unloaded = load_file(folder / UNLOADED) if (folder / UNLOADED).exists() else {}
        return cls(files, entries, unloaded, getattr(torch, manifest["computed_in"]))

    def write(self, folder: Path) -> None:
        keys = {key: asdict(entry) for key, entry in self.entries.items()}
        manifest = {"computed_in": str(self.computed_in).removeprefix("torch."), "keys": keys}
        write_files(self.files | {MANIFEST: json.dumps(manifest).encode()}, folder)
        if self.unloaded:
            save_safetensors(self.unloaded, folder / UNLOADED)


def read_folder(folder: Path) -> Files:
    found = (file for file in folder.rglob("*") if file.is_file() and file.name != UNLOADED)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
