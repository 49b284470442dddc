"""A source's tensors as its files hold them, read without building a model."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from padless.config import ModelConfig
from padless.model.nf4 import Nf4
from padless.model.patches import import_bitsandbytes
from padless.model.source import explained, weight_files

Tensors = dict[str, Tensor]

# Beside each weight that bitsandbytes packed.
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = (_NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


@dataclass(frozen=True)
class Entry:
    """What a checkpoint says of one of its keys."""

    shard: int
    shape: list[int]
    dtype: str

    @classmethod
    def of(cls, tensor: Tensor, shard: int = 0) -> "Entry":
        return cls(shard, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def read_entries(base: ModelConfig) -> dict[str, Entry]:
    """A quantised weight has one entry, under the key that it has once dequantised."""
    shards = _shards(base, "meta")
    entries = {key: Entry.of(t, number) for number, shard in enumerate(shards) for key, t in shard.items()}
    for key in list(entries):
        if key + _NF4_STATE in entries:
            for part in _NF4_PARTS:
                entries.pop(key + part, None)
        elif (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in entries:  # MXFP4
            entries[name] = entries.pop(key)
            del entries[f"{name}_scales"]
    return entries


def read_tensors(base: ModelConfig, keys: list[str]) -> Tensors:
    """Dequantised, and copied into memory, so that they outlive the files."""
    wanted, stored = {key + part for key in keys for part in ("", *_NF4_PARTS)}, Tensors()
    for shard in _shards(base, "cpu") if keys else ():
        stored |= {
            key: shard[key].clone(memory_format=torch.contiguous_format) for key in wanted & shard.keys()
        }
    return {key: _from_nf4(stored, key) if key + _NF4_STATE in stored else stored[key] for key in keys}


def _shards(base: ModelConfig, device: str) -> Iterator[Tensors]:
    """The files are memory-mapped, so only the tensors that are used get read."""
    from transformers.modeling_utils import load_state_dict

    with explained(base):
        yield from (load_state_dict(str(file), device) for file in weight_files(base))


def _from_nf4(stored: Tensors, key: str) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import QuantState

    parts = {key + part: stored[key + part] for part in _NF4_PARTS if key + part in stored}
    state = QuantState.from_dict(parts, torch.device("cpu"))
    return Nf4.of(stored[key], state).dequantised(state.dtype)
