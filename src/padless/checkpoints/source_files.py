"""Selects the files of a source model, other than its weights, that an export carries over.

A model's folder may also hold weights in other formats, which training makes stale, as well as a trainer's
state, data, scripts and credentials. An export is often published, so those are left behind.
"""

import json
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from padless.checkpoints.config_edits import Files
from padless.config import ModelConfig
from padless.model.source import (
    ADAPTER_CONFIG,
    adapter_stack,
    explain_load_errors,
    find_file,
    tokenizer_source,
)

PUSH_IGNORE = ".pushignore"  # names the files of an export that `--push` does not upload, one on each line

# These override each other when a tokenizer loads, so all of them must come from one folder.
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
# Publishers name their other files as they like, so any small document is kept, unless `_LEFT_BEHIND`.
_DOCUMENTS = ("*.json", "*.yaml", "*.yml", "*.txt", "*.md", "*.pdf", "*.jinja")
_LARGEST_DOCUMENT = 2**20  # bytes
_LEFT_BEHIND = (
    *("readme*", "config.json", ADAPTER_CONFIG, *_TOKENIZER_SETTINGS),  # an export writes its own
    *("*.index*.json", "params.json", "*quant*config.json", "manifest.json"),  # about the weights' files
    *("train*", "*args.json", "*results*", "run.json", "config.yaml"),  # a trainer's
    *(".*", "*secret*", "*credential*", "*password*", "token.*", "*[-_]token.*", "*key.*", "*keys.*"),
)


def read_source_files(source: ModelConfig) -> Files:
    """Read the source's configs, tokenizer files, licences, remote code and small documents.

    An adapter's files replace those of its base. Documents of unknown name from a local folder may be private
    notes, so they are listed in `.pushignore`.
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
    """Remove a file from `.pushignore`, because the model needs it."""
    if others := [other for other in parse_push_ignore(files.pop(PUSH_IGNORE, b"")) if other != name]:
        files[PUSH_IGNORE] = _format_push_ignore(others)


def parse_push_ignore(content: bytes) -> list[str]:
    return [os.fsdecode(line) for line in content.splitlines()]


def _format_push_ignore(names: list[str]) -> bytes:
    return os.fsencode("".join(f"{name}\n" for name in names))


def _local_folder(source: ModelConfig, config_name: str, patterns: list[str]) -> Path:
    """Return the source's folder. For a Hub repository, download the wanted files and return its snapshot."""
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

    A tokenizer's entry is a pair of its slow and fast classes. In old configs that pair is the whole map.
    """
    try:
        auto_map = json.loads(config).get("auto_map") or {}
    except ValueError:  # in a file that the run never opens
        return []
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry) if name]
