"""Which of a source's files, other than its weights, belong to the model.

A model's folder may also hold weights in other formats, which training makes stale, a trainer's state, data,
scripts and credentials. An export is often published, so those stay behind.
"""

import json
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from padless.config import ModelConfig
from padless.model.source import (
    ADAPTER_CONFIG,
    adapter_stack,
    explain_load_errors,
    find_file,
    tokenizer_source,
)

Files = dict[str, bytes]  # by their paths inside a model's folder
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
# Publishers name their other files as they like, so small documents of any name come along, but for these.
_DOCUMENTS = ("*.json", "*.yaml", "*.yml", "*.txt", "*.md", "*.pdf", "*.jinja")
_LARGEST_DOCUMENT = 2**20  # bytes
_LEFT_BEHIND = (
    *("readme*", "config.json", ADAPTER_CONFIG, *_TOKENIZER_SETTINGS),  # an export's own are written apart
    *("*.index*.json", "params.json", "*quant*config.json", "manifest.json"),  # about the weights' files
    *("train*", "*args.json", "*results*", "run.json", "config.yaml"),  # a trainer's
    *(".*", "*secret*", "*credential*", "*password*", "token.*", "*[-_]token.*", "*key.*", "*keys.*"),
)


def read_source_files(source: ModelConfig) -> Files:
    """An adapter's own files take the place of its base's.

    A local folder's documents of unknown name may be private notes, so they are listed in `.pushignore`.
    """
    files, private, with_tokenizer = Files(), set[str](), tokenizer_source(source)
    for number, layer in enumerate(adapter_stack(source)):
        patterns = [*_KNOWN_FILES, *(_TOKENIZER_SETTINGS if layer == with_tokenizer else ())]
        folder = _folder(layer, ADAPTER_CONFIG if number else "config.json", patterns)
        with explain_load_errors(layer):
            found = _read(folder, patterns if number else ["config.json", *patterns])
            documents = _documents(folder)
            files |= documents | found | _remote_code(folder, found)
        if Path(layer.name_or_path).is_dir():
            private |= documents.keys() - found.keys()
    if private:
        files[PUSH_IGNORE] = os.fsencode("".join(f"{name}\n" for name in sorted(private)))
    return files


def allow_pushing(files: Files, name: str) -> None:
    """Takes a file that the model turns out to need off the list in `.pushignore`."""
    if others := [line for line in files.pop(PUSH_IGNORE, b"").splitlines() if line != os.fsencode(name)]:
        files[PUSH_IGNORE] = b"\n".join(others) + b"\n"


def _folder(source: ModelConfig, config_name: str, patterns: list[str]) -> Path:
    """For a Hub repository, its snapshot in the cache."""
    from huggingface_hub import snapshot_download

    config = find_file(source, config_name)
    assert config
    if not Path(source.name_or_path).is_dir():
        with suppress(OSError):  # offline, the cache is all there is
            snapshot_download(
                source.name_or_path,
                revision=config.parent.name,
                allow_patterns=[*patterns, *_DOCUMENTS, "*.py"],
                ignore_patterns=[
                    f"*/{each}" for each in _DOCUMENTS if each != "*.jinja"
                ],  # `*` spans folders
            )
    return config.parent


def _documents(folder: Path) -> Files:
    found = (file for pattern in _DOCUMENTS for file in folder.glob(pattern) if file.is_file())
    return {
        file.name: file.read_bytes()
        for file in found
        if file.stat().st_size <= _LARGEST_DOCUMENT
        and not any(fnmatch(file.name.lower(), pattern) for pattern in _LEFT_BEHIND)
    }


def _read(folder: Path, patterns: list[str]) -> Files:
    found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def _remote_code(folder: Path, files: Files) -> Files:
    """The modules that the configs name in `auto_map`, and those that they import. None of it is run."""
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
            wanted += [f"{package}/{each}".lstrip("/") for each in get_relative_imports(folder / name)]
    return code


def _auto_classes(config: bytes) -> list[str]:
    """A tokenizer's entry is a pair of its slow and its fast class, and once stood alone as the whole map."""
    try:
        auto_map = json.loads(config).get("auto_map") or {}
    except ValueError:  # in a file that the run never opens
        return []
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry) if name]
