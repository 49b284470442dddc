"""A source's tensors as its files hold them, read without building a model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.lora.nf4 import Nf4Weight
from padless.model.patches import import_bitsandbytes
from padless.model.source import explain_load_errors, weight_files

StateDict = dict[str, Tensor]

# Beside each weight that bitsandbytes packed.
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = (_NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


@dataclass(frozen=True)
class TensorInfo:
    """What a checkpoint says of one of its keys."""

    shard: int
    shape: list[int]
    dtype: str

    @classmethod
    def from_tensor(cls, tensor: Tensor, shard: int = 0) -> "TensorInfo":
        return cls(shard, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def read_tensor_infos(base: ModelConfig) -> dict[str, TensorInfo]:
    """A quantised weight has one entry, under the key that it has once dequantised."""
    shards = _shards(base, "meta")
    entries = {
        key: TensorInfo.from_tensor(t, number)
        for number, shard in enumerate(shards)
        for key, t in shard.items()
    }
    for key in list(entries):
        if key + _NF4_STATE in entries:
            for part in _NF4_PARTS:
                entries.pop(key + part, None)
        elif (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in entries:  # MXFP4
            entries[name] = entries.pop(key)
            del entries[f"{name}_scales"]
    return entries


def read_source_tensors(base: ModelConfig, keys: list[str]) -> StateDict:
    """Dequantised, and copied into memory, so that they outlive the files."""
    wanted, stored = {key + part for key in keys for part in ("", *_NF4_PARTS)}, StateDict()
    for shard in _shards(base, "cpu") if keys else ():
        stored |= {
            key: shard[key].clone(memory_format=torch.contiguous_format) for key in wanted & shard.keys()
        }
    return {key: _from_nf4(stored, key) if key + _NF4_STATE in stored else stored[key] for key in keys}


def save_safetensors(tensors: StateDict, file: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with the umask's permissions. safetensors would make it owner-only."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt"} | (metadata or {}))
    file.chmod(mode)


def _shards(base: ModelConfig, device: str) -> Iterator[StateDict]:
    """The files are memory-mapped, so only the tensors that are used get read."""
    from transformers.modeling_utils import load_state_dict

    with explain_load_errors(base):
        yield from (load_state_dict(str(file), device) for file in weight_files(base))


def _from_nf4(stored: StateDict, key: str) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import QuantState

    parts = {key + part: stored[key + part] for part in _NF4_PARTS if key + part in stored}
    state = QuantState.from_dict(parts, torch.device("cpu"))
    return Nf4Weight.from_quant_state(stored[key], state).dequantize(state.dtype)


# MERGED: From the names of a loaded model's tensors back to the keys of the checkpoint that it came from.
# MERGED: As it loads, transformers adds or drops prefixes, renames keys, and converts tensors: it stacks experts, and
# MERGED: fuses or splits projections. We pass the checkpoint's keys through the same rules to see where each went.


@dataclass
class _Conversion:
    """One use of a transformers `WeightConverter`, such as on one layer's experts."""

    converter: Any
    names: list[str]  # of the tensors that it made
    keys: dict[str, str] = field(default_factory=dict)  # that it read, by their names as it was given them


class WeightKeys:
    """`model` has no adapters or 4-bit layers, and may be on the meta device."""

    def __init__(self, model: Any, entries: dict[str, TensorInfo]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        self._model, self.entries = model, entries
        self._prefix = type(model).base_model_prefix  # as it was in loading: we correct Llama 4's afterwards
        rules, names = get_model_conversion_mapping(model), model.state_dict()
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if rule not in converters]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

        self._keys: dict[str, list[str]] = defaultdict(list)  # that each of the model's tensors was read from
        self.unloaded: list[str] = []  # the keys that the model has no place for
        self._conversions: dict[str, _Conversion] = {}
        for key in sorted(entries, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, converters, self._prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name not in names:
                self.unloaded.append(key)
            elif pattern is None:
                self._keys[name].append(key)
            else:
                conversion = self._conversion(name, by_pattern[pattern])
                conversion.keys[self._unprefixed(rename_source_key(key, self._renamings, [])[0])] = key
                for each in conversion.names:
                    self._keys[each].append(key)

    def require_backbone(self, source_name: str) -> None:
        """If a weight's key were not found, an export would hold its untrained value under that key."""
        found = {
            id(each) for name, each in self._model.state_dict(keep_vars=True).items() if name in self._keys
        }
        optional = self._model._keys_to_ignore_on_load_missing or ()
        for name, each in self._model.base_model.named_parameters(self._model.base_model_prefix):
            if id(each) not in found and not any(re.search(pattern, name) for pattern in optional):
                raise UserError(
                    f"Cannot tell which key of {source_name} holds {name}, so it could not be exported."
                )

    def to_stored_keys(self, tensors: StateDict) -> StateDict:
        """Tensors that were split from one key, such as q, k and v from a fused `qkv`, must come together."""
        stored: StateDict = {}
        for name, tensor in tensors.items():
            if conversion := self._conversions.get(name):
                if name == conversion.names[0]:
                    stored |= self._converted_back(conversion, tensors)
            else:
                stored |= dict.fromkeys(self._keys.get(name) or [self._new_key(name)], tensor)
        stored = {key: tensor.contiguous() for key, tensor in stored.items()}
        # safetensors refuses two keys for the same memory, as a tied embedding and head may have.
        owners = {tensor.data_ptr(): key for key, tensor in stored.items()}
        return {key: t if owners[t.data_ptr()] == key else t.clone() for key, t in stored.items()}

    def key_of(self, name: str) -> str:
        """For a tensor that cannot be converted back, since it is packed into 4 bits."""
        return name if name in self._conversions else self._keys[name][0]

    def entry_of(self, name: str) -> TensorInfo | None:
        return self.entries[self._keys[name][0]] if name in self._keys else None

    def _conversion(self, name: str, converter: Any) -> _Conversion:
        """transformers names a conversion after the first tensor that it makes."""
        if name not in self._conversions:
            made = converter.target_patterns
            conversion = _Conversion(converter, [name.replace(made[0], each) for each in made])
            self._conversions |= dict.fromkeys(conversion.names, conversion)
        return self._conversions[name]

    def _converted_back(self, conversion: _Conversion, tensors: StateDict) -> StateDict:
        reverse = conversion.converter.reverse_transform()
        for name in conversion.names:
            first, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first, name, pattern, tensors[name])
        stored: StateDict = {}
        for name, made in reverse.convert(first, model=self._model, config=self._model.config).items():
            key, tensor = conversion.keys[self._unprefixed(name)], made[0] if isinstance(made, list) else made
            # transformers transposes Qwen3-VL's experts only if their shape calls for it, and never back.
            shape = tuple(self.entries[key].shape)
            is_transposed = tensor.ndim == 3 and tensor.shape != shape and tensor.mT.shape == shape
            stored[key] = tensor.mT if is_transposed else tensor
        return stored

    def _new_key(self, name: str) -> str:
        """For a tensor that the checkpoint lacks, such as a head that was tied: in the style of its keys."""
        from transformers.core_model_loading import rename_source_key

        if not any(rule.was_used() for rule in self._renamings):
            return name
        candidates = (rule.reverse_transform().rename_source_key(name)[0] for rule in self._renamings)
        for key in candidates:
            if key != name and rename_source_key(key, self._renamings, [])[0] == name:
                return key
        return name

    def _unprefixed(self, name: str) -> str:
        """transformers adds or drops the backbone's prefix as the model needs it."""
        return name.removeprefix(f"{self._prefix}.")
