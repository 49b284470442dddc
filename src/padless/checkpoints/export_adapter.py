"""Builds a LoRA run's `adapter/`: one peft adapter from the base model to the trained model.

If the run started from other adapters, or added tokens, their changes go into the same adapter.
"""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.model.blocks import has_experts
from padless.model.loading import build_meta_model, load_config, load_with_towers
from padless.model.lora.merge import (
    PREFIX,
    AdapterChanges,
    keys_for_peft,
    merge_into_towers,
    read_tower_adapters,
)
from padless.model.multimodal import TextPart
from padless.model.source import adapter_stack
from padless.model.stored_weights import StateDict, save_safetensors
from padless.model.vision.tower import load_tower


@dataclass
class ExportedAdapter:
    """A peft adapter that is being assembled for saving: its config and its tensors."""

    config: Any
    tensors: dict[str, Tensor]
    layers: list[str]  # the full names of the modules that it wraps, which `config` may abbreviate

    @classmethod
    def from_peft_model(cls, adapted: Any) -> "ExportedAdapter":
        """Take the adapter of a peft model, as peft would save it."""
        import peft

        config, layers = adapted.peft_config["default"], adapted.base_model.targeted_module_names
        if has_experts(adapted):  # on loading, peft would take a bare `down_proj` for the experts' too
            config.target_modules = set(layers)
        tensors = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        return cls(config, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}, layers)

    @classmethod
    def from_changes(cls, merged: Any, changes: AdapterChanges, tied: bool) -> "ExportedAdapter":
        """Combine several merged LoRA adapters into one, by concatenating their A and B matrices.

        The combined LoRA rank is the sum of the adapters' ranks. A change that is not of low rank goes into
        `modules_to_save`. `tied` says whether the base model ties its embedding and LM head.
        """
        import peft

        full_modules = _modules_to_save(merged, changes, tied)
        prefixes = tuple(f"{name}." for name in full_modules)
        factors = {name: ab for name, ab in changes.factors.items() if not f"{name}.".startswith(prefixes)}
        tensors: dict[str, Tensor] = {}
        if not factors:  # peft needs a layer to adapt, so one is saved in full under an adapter of zeros
            name, (inputs, outputs) = next(
                (n, shape) for n in sorted(full_modules) if (shape := _linear_shape(merged, n))
            )
            full_modules.remove(name)
            factors[name] = [(torch.zeros(1, inputs), torch.zeros(outputs, 1))]
            tensors |= merged.get_submodule(name).state_dict(prefix=f"{name}.base_layer.")
        rank = max(sum(len(down) for down, _ in pairs) for pairs in factors.values())
        for name, pairs in factors.items():
            down, up = torch.cat([down for down, _ in pairs]), torch.cat([up for _, up in pairs], 1)
            is_embedding = isinstance(merged.get_submodule(name), nn.Embedding)
            key = f"{name}.lora_embedding_{{}}" if is_embedding else f"{name}.lora_{{}}.weight"
            tensors[key.format("A")] = F.pad(down, (0, 0, 0, rank - len(down)))
            tensors[key.format("B")] = F.pad(up, (0, rank - len(down)))
        for name in full_modules:
            tensors |= merged.get_submodule(name).state_dict(prefix=f"{name}.")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=rank,
            target_modules=sorted(factors),
            modules_to_save=sorted(full_modules) or None,
        )
        return cls(config, tensors, sorted(factors))

    def rename_for_peft(self, merged: Any) -> None:
        """Rename the tensors so that peft, which renames some as it loads, finds their layers.

        If no name works for a layer, its merged weight is saved in full instead. Call this after all tensors
        have been added.
        """
        keys = keys_for_peft(merged, self.config, self.tensors)
        unloadable = {re.split(r"\.(?:base_layer|lora_)", key)[0] for key in self.tensors if key not in keys}
        prefixes = tuple(f"{name}." for name in unloadable)
        self.tensors = {keys[key]: t for key, t in self.tensors.items() if not key.startswith(prefixes)}
        for name in unloadable:
            self.tensors |= merged.get_submodule(name).state_dict(prefix=f"{name}.")
        if unloadable:
            targets = self.config.target_parameters or ()
            self.config.target_parameters = [key for key in targets if not key.startswith(prefixes)] or None
            self.config.target_modules = self.layers = sorted(set(self.layers) - unloadable)
            self.config.modules_to_save = sorted({*unloadable, *(self.config.modules_to_save or ())})

    def add_rows(self, merged: Any, rows: dict[str, set[int]]) -> None:
        """Add the embedding and LM-head rows that changed, as peft's `trainable_token_indices`."""
        indices, seen = {}, set()
        for name, layer in merged.named_modules():
            if name in rows and f"{name}.weight" not in self.tensors and layer.weight not in seen:
                seen.add(layer.weight)  # peft gives a tied head the embedding's rows
                indices[name.rpartition(".")[2]] = ids = sorted(rows[name])
                self.tensors[f"{name}.token_adapter.trainable_tokens_delta"] = layer.weight.detach()[ids]
        self.config.trainable_token_indices = indices or None

    def add_multimodal_names(self, part: TextPart) -> None:
        """Store each tensor a second time, under the name that it has in the full multimodal model.

        The adapter then loads on both the text-only model and the full one.
        """
        self.config.target_modules = self.layers  # a short name or a pattern might match in a tower
        self.tensors |= {part.to_full_name(key): tensor for key, tensor in self.tensors.items()}
        for key in ("target_modules", "modules_to_save", "target_parameters"):
            if names := getattr(self.config, key):
                setattr(self.config, key, sorted({*names, *map(part.to_full_name, names)}))

    def add_full_modules(self, tensors: dict[str, Tensor]) -> None:
        """Add all tensors of some modules, which replace any adapters there, as `modules_to_save`."""
        modules = _outermost({key.rpartition(".")[0] for key in tensors})
        prefixes = tuple(f"{name}." for name in modules)
        self.tensors = {key: t for key, t in self.tensors.items() if not key.startswith(prefixes)} | tensors
        if layers := [name for name in self.layers if f"{name}.".startswith(prefixes)]:
            self.config.target_modules = self.layers = sorted(set(self.layers) - set(layers))
        self.config.modules_to_save = (
            sorted(_outermost({*(self.config.modules_to_save or ()), *modules})) or None
        )

    def save(self, folder: Path, base: ModelConfig) -> None:
        """Write the adapter's config and weights into `folder`, naming `base` as its base model."""
        config = self.config
        config.base_model_name_or_path, config.revision = base.name_or_path, base.revision
        config.inference_mode = True
        config.save_pretrained(folder)
        copies = {PREFIX + key: tensor.contiguous().clone() for key, tensor in self.tensors.items()}
        save_safetensors(copies, folder / "adapter_model.safetensors")


def _modules_to_save(merged: Any, changes: AdapterChanges, tied: bool) -> set[str]:
    """Return the outermost modules that changed in more than LoRA matrices or single embedding rows."""
    full_modules = changes.full_modules | (changes.rows.keys() & changes.factors.keys())
    layers = merged.get_input_embeddings(), merged.get_output_embeddings()
    end_names = {name for name, layer in merged.named_modules() if layer in layers}
    # If the base model ties its embedding and LM head, peft would load changes to one into both. So save both
    # in full.
    if tied and (end_names & full_modules or (changes.rows and layers[0].weight is not layers[1].weight)):
        full_modules |= end_names
    return _outermost(full_modules)


def _outermost(modules: set[str]) -> set[str]:
    prefixes = tuple(f"{name}." for name in modules)
    return {name for name in modules if not name.startswith(prefixes)}


def _linear_shape(model: Any, name: str) -> tuple[int, int] | None:
    """Return a linear layer's numbers of inputs and outputs, or None for any other module."""
    from transformers.pytorch_utils import Conv1D

    layer = model.get_submodule(name)
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else None


class AdaptedTowers(NamedTuple):
    """The changes that earlier LoRA adapters make to a multimodal model's vision or audio encoders."""

    model: Any  # the full model with those changes merged. None if the adapters touch no tower
    tensors: StateDict  # in fp32, all tensors of each tower module that changed


def merge_tower_adapters(source: ModelConfig, text_model: Any = None) -> AdaptedTowers:
    """Merge the vision and audio weights of any adapters that the run started from.

    The language model lacks those encoders ("towers"), so the export must merge them itself. The full
    multimodal model is loaded only if an adapter has such weights. `text_model` is the language model on the
    meta device, if it is at hand.
    """
    unchanged = AdaptedTowers(None, {})
    base, *adapters = adapter_stack(source)
    if not adapters:
        return unchanged
    base_config = load_config(base)
    text_model = text_model or build_meta_model(base, base_config)
    if not (part := TextPart.find(text_model, base_config)):
        return unchanged
    if not (tower_adapters := read_tower_adapters(text_model, source, part.tower_prefixes)):
        return unchanged

    model = load_with_towers(base)
    before = copy.deepcopy(_select_towers(model.state_dict(), part))
    for name, config, tensors in tower_adapters:
        model = merge_into_towers(model, name, config, tensors)
    after = _select_towers(model.state_dict(), part)
    changed = {name.rpartition(".")[0] for name, tensor in after.items() if not tensor.equal(before[name])}
    return AdaptedTowers(model, {name: t for name, t in after.items() if name.rpartition(".")[0] in changed})


def trained_tower_modules(source: ModelConfig, trained: StateDict) -> StateDict:
    """Return all tensors of each tower module that has a trained one, by their names in the full model.

    `trained` has the names of the weight files.
    """
    if not trained:
        return {}
    tower = load_tower(source)
    keys = tower.stored_keys
    prefixes = tuple(f"{name.rpartition('.')[0]}." for name, key in keys.items() if key in trained)
    tensors = tower.state_dict().items()
    return {name: trained.get(keys[name], start) for name, start in tensors if name.startswith(prefixes)}


def _select_towers(tensors: StateDict, part: TextPart) -> StateDict:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(part.tower_prefixes)}
