"""Collects everything in an exported model's folder except the trained tensors.

Checkpoints keep these files as `model_files/`. They are copied from the model that the run started from. That
model's folder may also hold weights in other formats, a trainer's state, data, scripts and credentials. Those
are not copied, because the weights would be stale and an export is often published.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from padless.chat.tokenizer import load_tokenizer
from padless.checkpoints import config_edits
from padless.checkpoints.config_edits import Files
from padless.checkpoints.export_adapter import AdaptedTowers, merge_tower_adapters
from padless.config import ModelConfig
from padless.model.classifier import build_meta_classifier
from padless.model.loading import build_meta_model, load_config
from padless.model.multimodal import drop_kept_towers
from padless.model.source import (
    ADAPTER_CONFIG,
    adapter_stack,
    explain_load_errors,
    find_file,
    read_json,
    tokenizer_source,
)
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

PUSH_IGNORE = ".pushignore"  # names the files of an export that `--push` does not upload, one on each line

# These tokenizer files override each other on loading, so they must all come from one folder: the adapter's
# or the base model's.
_TOKENIZER_SETTINGS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_KNOWN_FILES = (
    *("generation_config.json", "*processor_config.json", "chat_template.json"),
    *("*.model", "*.model.v*", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
    *("*parser*.py", "encoding/*.py"),  # vLLM's plugins, and what DeepSeek has in place of a chat template
    *("*LICEN[CS]E*", "[Ll]icen[cs]e*", "COPYING*", "*NOTICE*", "Notice*", "*_POLICY*"),
)
# Models come with other files under any name, so an export copies every small file of these types, unless it
# matches `_LEFT_BEHIND`.
_DOCUMENTS = ("*.json", "*.yaml", "*.yml", "*.txt", "*.md", "*.pdf", "*.jinja")
_LARGEST_DOCUMENT = 2**20  # bytes
_LEFT_BEHIND = (
    *("readme*", "config.json", ADAPTER_CONFIG, *_TOKENIZER_SETTINGS),  # an export writes its own
    *("*.index*.json", "params.json", "*quant*config.json", "manifest.json"),  # about the weights' files
    *("train*", "*args.json", "*results*", "run.json", "config.yaml"),  # a trainer's
    *(".*", "*secret*", "*credential*", "*password*", "token.*", "*[-_]token.*", "*key.*", "*keys.*"),
)


@dataclass(frozen=True)
class ModelFiles:
    """The files and untrained tensors that an export takes from the model that the run started from."""

    files: Files  # the source's configs, tokenizer and side files, edited where the run changed them
    tensor_infos: dict[str, TensorInfo]  # by key, how the source stores each tensor
    unloaded: StateDict  # the tensors that the run did not load: towers, or multi-token prediction layers
    compute_dtype: torch.dtype = torch.float32

    @classmethod
    def from_source(
        cls, source: ModelConfig, with_tensors: bool = True, keeps_towers: bool = True
    ) -> "ModelFiles":
        """Read the config and tokenizer files of the model at `source`, without quantisation settings.

        With `with_tensors`, also read the tensors that training does not load, such as a vision encoder's.
        Without `keeps_towers`, those include the towers that a Gemma model would load.
        """
        files = read_source_files(source)
        config_edits.set_quantization(files, None)
        with config_edits.edit_json(files, config_edits.CONFIG) as config:
            config.pop("transformers_weights", None)  # an export's weight files have the usual names
        model_files = cls(files, read_tensor_infos(adapter_stack(source)[0]), {})
        model = build_meta_model(source, load_config(source))
        keys = WeightKeys(model if keeps_towers else drop_kept_towers(model), model_files.tensor_infos)
        keys.require_backbone(source.name_or_path)
        if not with_tensors:
            return model_files
        return model_files.read_unloaded(source, merge_tower_adapters(source, model), keys)

    def read_unloaded(
        self, source: ModelConfig, towers: AdaptedTowers, keys: WeightKeys | None = None
    ) -> "ModelFiles":
        """Return a copy that also holds the tensors that training does not load, read from `source`.

        `towers` holds the changes that earlier adapters made to vision or audio encoders, which are applied.
        Pass the model's `WeightKeys` as `keys` if they are at hand, since computing them builds a model.
        """
        unloaded = read_source_tensors(adapter_stack(source)[0], (keys or self._keys(source)).unloaded)
        if towers.tensors:
            # Convert the entire state dict to the files' names, since one stored tensor may hold the weights
            # of several modules.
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
    """Read all files under a folder into memory, except `unloaded.safetensors`, which can be large."""
    found = (file for file in folder.rglob("*") if file.is_file() and file.name != UNLOADED)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_source_files(source: ModelConfig) -> Files:
    """Read the starting model's configs, tokenizer files, licences, remote code and small documents.

    An adapter's files replace those of its base model. Unrecognised documents in a local folder may be
    private notes, so they are listed in `.pushignore`, which keeps them from being uploaded to the Hub.
    """
    files, private, with_tokenizer = Files(), set[str](), tokenizer_source(source)
    for depth, layer in enumerate(adapter_stack(source)):
        patterns = [*_KNOWN_FILES, *(_TOKENIZER_SETTINGS if layer == with_tokenizer else ())]
        folder = _local_folder(layer, ADAPTER_CONFIG if depth else "config.json", patterns)
        with explain_load_errors(layer):
            found = _read_matching(folder, patterns if depth else ["config.json", *patterns])
            documents = _read_documents(folder)
            files |= documents | found | _read_remote_code(folder, found)
        if Path(layer.name_or_path).is_dir():
            private |= documents.keys() - found.keys()
    if private:
        files[PUSH_IGNORE] = _format_push_ignore(sorted(private))
    return files


def allow_pushing(files: Files, name: str) -> None:
    """Remove `name` from `.pushignore`, the list of files that are not uploaded to the Hub."""
    if others := [other for other in parse_push_ignore(files.pop(PUSH_IGNORE, b"")) if other != name]:
        files[PUSH_IGNORE] = _format_push_ignore(others)


def parse_push_ignore(content: bytes) -> list[str]:
    return [os.fsdecode(line) for line in content.splitlines()]


def _format_push_ignore(names: list[str]) -> bytes:
    return os.fsencode("".join(f"{name}\n" for name in names))


def _local_folder(source: ModelConfig, config_name: str, patterns: list[str]) -> Path:
    """Return a model's local folder. For a Hub model, first download the small files that an export needs."""
    from huggingface_hub import snapshot_download

    config = find_file(source, config_name)
    assert config
    if not Path(source.name_or_path).is_dir():
        with suppress(OSError):  # offline, the cache is all there is
            snapshot_download(
                source.name_or_path,
                revision=config.parent.name,
                allow_patterns=[*patterns, *_DOCUMENTS, "*.py"],
                # `*` also matches `/`, so documents in subfolders must be excluded.
                ignore_patterns=[f"*/{pattern}" for pattern in _DOCUMENTS if pattern != "*.jinja"],
            )
    return config.parent


def _read_documents(folder: Path) -> Files:
    """Read the folder's small documents, except those whose names suggest a trainer's state or a secret."""
    found = (file for pattern in _DOCUMENTS for file in folder.glob(pattern) if file.is_file())
    return {
        file.name: file.read_bytes()
        for file in found
        if file.stat().st_size <= _LARGEST_DOCUMENT
        and not any(fnmatch(file.name.lower(), pattern) for pattern in _LEFT_BEHIND)
    }


def _read_matching(folder: Path, patterns: list[str]) -> Files:
    found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def _read_remote_code(folder: Path, files: Files) -> Files:
    """Read the modules that the configs name in `auto_map`, and those that they import. None is run."""
    from transformers.dynamic_module_utils import get_relative_imports

    wanted = [
        class_path.rpartition(".")[0]
        for name, content in files.items()
        if name.endswith("config.json")
        for class_path in _auto_classes(content)
    ]
    code = Files()
    while wanted:
        name = f"{wanted.pop().replace('.', '/')}.py"
        if name not in code and not name.startswith("/") and (folder / name).is_file():
            code[name] = (folder / name).read_bytes()
            package = name.rpartition("/")[0]
            wanted += [f"{package}/{module}".lstrip("/") for module in get_relative_imports(folder / name)]
    return code


def _auto_classes(config: bytes) -> list[str]:
    """Return the class paths in a config's `auto_map`.

    A tokenizer's entry is a list of its slow and fast classes. In old configs `auto_map` is itself that list.
    """
    try:
        auto_map = json.loads(config).get("auto_map") or {}
    except ValueError:  # in a file that the run never opens
        return []
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry) if name]
