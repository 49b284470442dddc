"""Reads and writes a model's weight files, and maps loaded tensors back to their names in those files.

Here a "key" is a tensor's name in the weight files, and a "name" is its name in the loaded model. They can
differ, because transformers adds or drops prefixes, renames keys, stacks experts, and fuses or splits
projections as it loads.
"""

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

# The suffixes of the keys that bitsandbytes stores beside each NF4 weight.
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = (_NF4_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


@dataclass(frozen=True)
class TensorInfo:
    """The shard number, shape and dtype of one tensor in a model's weight files."""

    shard: int
    shape: list[int]
    dtype: str

    @classmethod
    def from_tensor(cls, tensor: Tensor, shard: int = 0) -> "TensorInfo":
        return cls(shard, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def read_tensor_infos(base: ModelConfig) -> dict[str, TensorInfo]:
    """Return the shard, shape and dtype of each tensor in a model's weight files, without reading it.

    A quantised weight, which is stored as several tensors, gets one entry under its unquantised name.
    """
    infos: dict[str, TensorInfo] = {}
    for index, shard in enumerate(_iter_shards(base, "meta")):
        infos |= {key: TensorInfo.from_tensor(tensor, index) for key, tensor in shard.items()}
    for key in list(infos):
        if key + _NF4_STATE in infos:
            for suffix in _NF4_PARTS:
                infos.pop(key + suffix, None)
        elif (name := key.removesuffix("_blocks")) != key and f"{name}_scales" in infos:  # MXFP4
            infos[name] = infos.pop(key)
            del infos[f"{name}_scales"]
    return infos


def read_source_tensors(base: ModelConfig, keys: list[str]) -> StateDict:
    """Read tensors from a model's weight files, dequantised and copied so that they outlive the files."""
    if not keys:
        return {}
    wanted, stored = {key + suffix for key in keys for suffix in ("", *_NF4_PARTS)}, StateDict()
    for shard in _iter_shards(base, "cpu"):
        for key in wanted & shard.keys():
            stored[key] = shard[key].clone(memory_format=torch.contiguous_format)
    return {key: _dequantize(stored, key) if key + _NF4_STATE in stored else stored[key] for key in keys}


def save_safetensors(tensors: StateDict, file: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file with the umask's permissions. safetensors would make it owner-only."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt"} | (metadata or {}))
    file.chmod(mode)


def _iter_shards(base: ModelConfig, device: str) -> Iterator[StateDict]:
    """Yield each weight file's tensors, memory-mapped so that only those in use are read."""
    from transformers.modeling_utils import load_state_dict

    with explain_load_errors(base):
        yield from (load_state_dict(str(file), device) for file in weight_files(base))


def _dequantize(stored: StateDict, key: str) -> Tensor:
    """Dequantise the NF4 weight under `key`, using the state that bitsandbytes stored beside it."""
    import_bitsandbytes()
    from bitsandbytes.functional import QuantState

    parts = {key + part: stored[key + part] for part in _NF4_PARTS if key + part in stored}
    state = QuantState.from_dict(parts, torch.device("cpu"))
    return Nf4Weight.from_quant_state(stored[key], state).dequantize(state.dtype)


@dataclass
class _Conversion:
    """One application of a transformers `WeightConverter`, such as stacking one layer's experts."""

    converter: Any
    names: list[str]  # the tensors that it produced
    keys: dict[str, str] = field(default_factory=dict)  # its inputs: renamed key -> stored key


class WeightKeys:
    """Maps a loaded model's tensor names to their names ("keys") in its weight files.

    It replays the renamings and conversions that transformers applies as it loads. `model` must have no
    adapters or NF4 layers, and may be on the meta device.
    """

    def __init__(self, model: Any, tensor_infos: dict[str, TensorInfo]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        self._model, self.tensor_infos = model, tensor_infos
        self._prefix = type(model).base_model_prefix  # the class's, as padless overrides Llama 4's
        rules, names = get_model_conversion_mapping(model), model.state_dict()
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if rule not in converters]
        converter_by_pattern = {pattern: item for item in converters for pattern in item.source_patterns}

        self._keys: dict[str, list[str]] = defaultdict(list)  # tensor name -> the keys it was read from
        self.unloaded: list[str] = []  # the keys that match no tensor of the model
        self._conversions: dict[str, _Conversion] = {}
        for key in sorted(tensor_infos, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, converters, self._prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name not in names:
                self.unloaded.append(key)
            elif pattern is None:
                self._keys[name].append(key)
            else:
                conversion = self._conversion(name, converter_by_pattern[pattern])
                conversion.keys[self._unprefixed(rename_source_key(key, self._renamings, [])[0])] = key
                for item in conversion.names:
                    self._keys[item].append(key)

    def require_backbone(self, source_name: str) -> None:
        """Raise a `UserError` unless every backbone weight can be traced to a tensor in the weight files.

        Otherwise an export would silently copy that weight's untrained value from the starting model.
        """
        tensors = self._model.state_dict(keep_vars=True)
        found = {id(tensor) for name, tensor in tensors.items() if name in self._keys}
        optional = self._model._keys_to_ignore_on_load_missing or ()
        for name, tensor in self._model.base_model.named_parameters(self._model.base_model_prefix):
            if id(tensor) not in found and not any(re.search(pattern, name) for pattern in optional):
                raise UserError(
                    f"Cannot tell which tensor in the weight files of {source_name} holds {name}, so the "
                    "trained model could not be exported."
                )

    def to_stored_keys(self, tensors: StateDict) -> StateDict:
        """Convert the model's tensors to the names and shapes that its weight files use.

        Tensors that were split from one stored tensor, such as q, k and v from a fused `qkv`, must be passed
        together.
        """
        stored: StateDict = {}
        for name, tensor in tensors.items():
            if conversion := self._conversions.get(name):
                if name == conversion.names[0]:
                    stored |= self._converted_back(conversion, tensors)
            else:
                stored |= dict.fromkeys(self._keys.get(name) or [self._new_key(name)], tensor)
        stored = {key: tensor.contiguous() for key, tensor in stored.items()}
        # safetensors refuses to save two tensors that share memory, as a tied embedding and LM head do.
        owners = {tensor.data_ptr(): key for key, tensor in stored.items()}
        return {key: t if owners[t.data_ptr()] == key else t.clone() for key, t in stored.items()}

    def packed_key(self, name: str) -> str:
        """Return the name under which to save the NF4 weight `name`.

        That is its name in the original weight files. But if transformers fused or split it on loading,
        `name` is kept, because that conversion cannot be reversed on quantised weights.
        """
        return name if name in self._conversions else self._keys[name][0]

    def stored_key(self, name: str) -> str | None:
        """Return a tensor's name in the weight files, or None unless they hold it just as it is loaded."""
        return self._keys[name][0] if name in self._keys and name not in self._conversions else None

    def stored_info(self, name: str) -> TensorInfo | None:
        """Return a tensor's shard, shape and dtype in the weight files, or None if they lack it."""
        return self.tensor_infos[self._keys[name][0]] if name in self._keys else None

    def _conversion(self, name: str, converter: Any) -> _Conversion:
        """Return the record of how transformers builds the model tensor `name` from tensors in weight files.

        An example is stacking one layer's experts into one tensor. `converter` is transformers'
        `WeightConverter` for that operation, and `name` is the first tensor that it outputs. The record is
        created on first use.
        """
        if name not in self._conversions:
            targets = converter.target_patterns
            conversion = _Conversion(converter, [name.replace(targets[0], target) for target in targets])
            self._conversions |= dict.fromkeys(conversion.names, conversion)
        return self._conversions[name]

    def _converted_back(self, conversion: _Conversion, tensors: StateDict) -> StateDict:
        """Undo one of transformers' loading conversions, and return the tensors by their stored names."""
        reverse = conversion.converter.reverse_transform()
        for name in conversion.names:
            first, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first, name, pattern, tensors[name])
        stored: StateDict = {}
        for name, made in reverse.convert(first, model=self._model, config=self._model.config).items():
            key, tensor = conversion.keys[self._unprefixed(name)], made[0] if isinstance(made, list) else made
            # transformers transposes Qwen3-VL's experts on loading if their shape calls for it, but its
            # reverse conversion does not undo that.
            shape = tuple(self.tensor_infos[key].shape)
            is_transposed = tensor.ndim == 3 and tensor.shape != shape and tensor.mT.shape == shape
            stored[key] = tensor.mT if is_transposed else tensor
        return stored

    def _new_key(self, name: str) -> str:
        """Return a name to save a tensor under that the weight files lack, such as an untied LM head.

        The name follows the same convention as the other tensors in the files.
        """
        from transformers.core_model_loading import rename_source_key

        if not any(rule.was_used() for rule in self._renamings):
            return name
        candidates = (rule.reverse_transform().rename_source_key(name)[0] for rule in self._renamings)
        for key in candidates:
            if key != name and rename_source_key(key, self._renamings, [])[0] == name:
                return key
        return name

    def _unprefixed(self, name: str) -> str:
        """Strip the backbone's prefix, which transformers adds or drops as the model class needs it."""
        return name.removeprefix(f"{self._prefix}.")
