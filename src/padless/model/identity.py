"""Fingerprints a model's weights and config. "Identity" means which model it is, not an identity layer.

This keeps a resume or an export from using other weights unnoticed.

A `ModelIdentity` is a JSON dict, stored in `run.json` and in checkpoints. It says where the model is
(`name_or_path`, `revision`) and what it holds (digests of its `weights` and `config`). An adapter's identity
also has that of its `base`.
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

# Config keys that only say where the weights are. A resumed run may change them, if the weights' hashes stay
# the same.
LOCATION_KEYS = ("model.name_or_path", "model.revision", "model.base", "model.base_revision")

# Entries of a config that say where it came from, and so are left out of its digest.
_PROVENANCE = {"transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "revision"}
_MIN_CACHED_BYTES = 2**26  # smaller files are hashed each time


def identify_model(source: ModelConfig) -> ModelIdentity:
    """Hash a model's weights and config, downloading them if they are on the Hub and not cached."""
    model, *adapters = adapter_stack(source)
    identity = _identify_one(model, "config.json")
    for adapter in adapters:
        identity = _identify_one(adapter, ADAPTER_CONFIG) | {"base": identity}
    return identity


def base_identity(identity: ModelIdentity) -> ModelIdentity:
    """Return the location and hashes of the base model underneath any adapters in `identity`."""
    while "base" in identity:
        identity = identity["base"]
    return identity


def content_digests(identity: ModelIdentity) -> list[str]:
    """Return the hashes of the weights and configs of a model and, for an adapter, of its base models."""
    below = content_digests(identity["base"]) if "base" in identity else []
    return [identity["weights"], identity["config"], *below]


def pin_source(source: ModelConfig, identity: ModelIdentity) -> ModelConfig:
    """Return `source` pointed at the absolute path or Hub commit that `identity` recorded."""
    base = identity.get("base", {})
    return replace(
        source,
        name_or_path=identity["name_or_path"],
        revision=identity["revision"],
        base=base.get("name_or_path"),
        base_revision=base.get("revision"),
    )


def describe_difference(before: ModelIdentity, now: ModelIdentity) -> str | None:
    """Say in words how two models differ, or return None if they differ at most in location."""
    old, new = _format_location(before), _format_location(now)
    for key, label in (("weights", "weights"), ("config", "settings")):
        if before[key] != now[key]:
            if old == new:
                return f"the {label} in {new} have changed"
            return f"{new} has other {label} than {old} had"
    if "base" in before and "base" in now:
        return describe_difference(before["base"], now["base"])
    return None


def _format_location(identity: ModelIdentity) -> str:
    return identity["name_or_path"] + (f"@{identity['revision'][:8]}" if identity["revision"] else "")


def _identify_one(source: ModelConfig, config_name: str) -> ModelIdentity:
    """Return the location and content hashes of one model or adapter, without those of its base model."""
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
    """Return a file's SHA-256 digest. For a large file, one rank computes it and caches it on the disk."""
    stat = path.stat()
    if stat.st_size >= _MIN_CACHED_BYTES:
        folder = cache_folder("digests")
        cached = folder / _digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        with suppress(OSError):  # a cache that cannot be written only costs time
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(cached.with_suffix(".lock")):
                if not (cached.exists() and cached.stat().st_size):
                    cached.write_text(_sha256(path), encoding="ascii")
                return cached.read_text(encoding="ascii")
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
