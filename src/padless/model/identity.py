"""Which weights a name points to, so that a resume or an export never meets others unawares.

A record says where they are (`name_or_path`, `revision`) and what they are (digests of the `weights` and the
`config`). An adapter's has its `base`'s too.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.source import (
    ADAPTER_CONFIG,
    adapter_stack,
    explain_load_errors,
    find_file,
    read_json,
    weight_files,
)
from padless.paths import cache_folder

ModelIdentity = dict[str, Any]

# The keys that only say where the weights are. `pin_source` sets them, and `describe_difference` is their judge.
LOCATION_KEYS = ("model.name_or_path", "model.revision", "model.base", "model.base_revision")

_PROVENANCE = {"transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "revision"}
_REMEMBERED_FROM = 2**26  # bytes. Smaller files are read each time


def identify_model(source: ModelConfig) -> ModelIdentity:
    """Downloads the weights, if they are on the Hub and not in its cache."""
    model, *adapters = adapter_stack(source)
    record = _describe(model, "config.json")
    for adapter in adapters:
        record = _describe(adapter, ADAPTER_CONFIG) | {"base": record}
    return record


def base_identity(record: ModelIdentity) -> ModelIdentity:
    """The whole model under any adapters."""
    while "base" in record:
        record = record["base"]
    return record


def content_digests(record: ModelIdentity) -> list[str]:
    """Its digests, and nothing of where the weights are."""
    return [
        record["weights"],
        record["config"],
        *(content_digests(record["base"]) if "base" in record else ()),
    ]


def pin_source(source: ModelConfig, record: ModelIdentity) -> ModelConfig:
    """`source`, pointing to where the record's weights were: an absolute path, or a commit on the Hub."""
    base = record.get("base", {})
    return replace(
        source,
        name_or_path=record["name_or_path"],
        revision=record["revision"],
        base=base.get("name_or_path"),
        base_revision=base.get("revision"),
    )


def describe_difference(before: ModelIdentity, now: ModelIdentity) -> str | None:
    """None if they are the same model, wherever it lies."""
    old, new = _place(before), _place(now)
    for part, differs in (("weights", "weights"), ("config", "settings")):
        if before[part] != now[part]:
            if old == new:
                return f"the {differs} in {new} have changed"
            return f"{new} has other {differs} than {old} had"
    if "base" in before and "base" in now:
        return describe_difference(before["base"], now["base"])
    return None


def _place(record: ModelIdentity) -> str:
    return record["name_or_path"] + (f"@{record['revision'][:8]}" if record["revision"] else "")


def _describe(source: ModelConfig, config_name: str) -> ModelIdentity:
    config = find_file(source, config_name)
    if config is None:
        raise UserError(f"Cannot load the model {source.name_or_path}: found no {config_name} there.")
    if Path(source.name_or_path).is_dir():
        source = replace(source, name_or_path=str(config.parent.resolve()), revision=None)
    else:
        source = replace(source, revision=config.parent.name)  # the cache names a snapshot by its commit
    settings = read_json(source, config_name) or {}
    with explain_load_errors(source), ThreadPoolExecutor(8) as pool:
        digests = list(pool.map(_file_digest, weight_files(source)))
    return {
        "name_or_path": source.name_or_path,
        "revision": source.revision,
        "weights": _digest(digests),
        "config": _digest({key: value for key, value in settings.items() if key not in _PROVENANCE}),
    }


def _file_digest(path: Path) -> str:
    """A large file is read once, by one rank, until it is written to or replaced."""
    stat = path.stat()
    if stat.st_size >= _REMEMBERED_FROM:
        folder = cache_folder("digests")
        note = folder / _digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        with suppress(OSError):  # a cache that cannot be written only costs time
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(note.with_suffix(".lock")):
                if not (note.exists() and note.stat().st_size):
                    note.write_text(_sha256(path), encoding="ascii")
                return note.read_text(encoding="ascii")
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
