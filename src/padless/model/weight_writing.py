"""Writes a model's tensors as safetensors, under the keys and in the shards of its source."""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from padless.model.stored_weights import Entry, Tensors
from padless.model.weight_keys import WeightKeys


def write_weights(
    folder: Path,
    tensors: Tensors,
    keys: WeightKeys,
    dtype: torch.dtype,
    as_they_are: Tensors,
    metadata: dict[str, str],
) -> None:
    """`tensors` have the model's names, and `as_they_are` the checkpoint's keys.

    One shard at a time is cast and converted, so that the weights are never in memory twice.
    """
    names, kept = defaultdict[int, list[str]](list), defaultdict[int, Tensors](dict)
    for name in _to_store(tensors, keys):
        names[_shard(keys.entry_of(name))].append(name)
    for key, tensor in as_they_are.items():
        weight = "".join(key.partition(".weight")[:2])  # a 4-bit weight's scales go into its shard
        kept[_shard(keys.entries.get(key) or keys.entries.get(weight))][key] = tensor

    shards, weight_map, size = sorted({*names, *kept}), dict[str, str](), 0
    in_fp32 = kept_in_fp32(keys.entries)

    def cast(name: str, tensor: Tensor) -> Tensor:
        """Buffers keep their precision."""
        stays_fp32 = keys.entry_of(name) in in_fp32
        is_buffer = not isinstance(tensor, nn.Parameter)
        return tensor.detach().to(torch.float32 if stays_fp32 else tensor.dtype if is_buffer else dtype)

    for number, shard in enumerate(shards, 1):
        stored = kept[shard] | keys.as_stored({name: cast(name, tensors[name]) for name in names[shard]})
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        save_file(stored, folder / file, {"format": "pt"} | metadata)
        weight_map |= dict.fromkeys(stored, file)
        size += sum(tensor.nbytes for tensor in stored.values())
        del stored
    if shards[1:]:
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def kept_in_fp32(entries: dict[str, Entry]) -> list[Entry]:
    """What a source in half precision holds in fp32, such as `A_log` or a router, stays so in an export."""
    is_half_precision = _main_dtype(entries) != "float32"
    return [entry for entry in entries.values() if is_half_precision and entry.dtype == "float32"]


def _to_store(tensors: Tensors, keys: WeightKeys) -> list[str]:
    """A tied tensor goes under each key that the source has for it, and under no other."""
    names = [name for name in tensors if keys.entry_of(name)]
    seen = {id(tensors[name]) for name in names}
    for name, tensor in tensors.items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            names.append(name)
    return names


def _shard(entry: Entry | None) -> int:
    return entry.shard if entry else 0


def _main_dtype(entries: dict[str, Entry]) -> str:
    sizes = Counter[str]()
    for entry in entries.values():
        sizes[entry.dtype] += math.prod(entry.shape) * ("float" in entry.dtype)
    return sizes.most_common(1)[0][0]
