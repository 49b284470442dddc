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
from padless.errors import UserError
from padless.model.blocks import has_experts
from padless.model.loading import build_meta_model, load_config, load_with_towers
from padless.model.lora.merge import (
    PREFIX,
    AdapterChanges,
    keys_for_peft,
    load_adapter_tensors,
    read_mergeable_adapter,
)
from padless.model.multimodal import TextPart
from padless.model.source import adapter_stack
from padless.model.stored_weights import StateDict, save_safetensors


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
        """Add these tensors, and put the modules that own them in `modules_to_save`."""
        self.tensors |= tensors
        names = {*(self.config.modules_to_save or ()), *(key.rpartition(".")[0] for key in tensors)}
        self.config.modules_to_save = sorted(names) or None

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
    prefixes = tuple(f"{name}." for name in full_modules)
    return {name for name in full_modules if not name.startswith(prefixes)}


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


def merge_tower_adapters(source: ModelConfig) -> AdaptedTowers:
    """Merge the vision and audio weights of any adapters that the run started from.

    Training on text does not load those encoders ("towers"), so only the export needs this. The full
    multimodal model is loaded only if an adapter has such weights.
    """
    unchanged = AdaptedTowers(None, {})
    base, *adapters = adapter_stack(source)
    if not adapters:
        return unchanged
    base_config = load_config(base)
    text_model = build_meta_model(base, base_config)
    if not (part := TextPart.find(text_model, base_config)):
        return unchanged
    tower_adapters = []
    for adapter in adapters:
        config, tensors = read_mergeable_adapter(text_model, adapter)
        if in_towers := _select_towers(tensors, part):
            tower_adapters.append((adapter.name_or_path, config, in_towers))
    if not tower_adapters:
        return unchanged

    model = load_with_towers(base)
    before = copy.deepcopy(_select_towers(model.state_dict(), part))
    for name, config, tensors in tower_adapters:
        model = _merge_into_towers(model, name, config, tensors)
    after = _select_towers(model.state_dict(), part)
    changed = {name.rpartition(".")[0] for name, tensor in after.items() if not tensor.equal(before[name])}
    return AdaptedTowers(model, {name: t for name, t in after.items() if name.rpartition(".")[0] in changed})


def _merge_into_towers(model: Any, adapter_name: str, config: Any, tensors: StateDict) -> Any:
    """Merge an adapter's vision and audio `tensors` into the full multimodal model.

    The adapter's text weights are not loaded, so the text layers do not change.
    """
    import peft

    # transformers 4 named the vision and audio encoders without the `model.` prefix, and peft does not add
    # it.
    tensors = {
        key if hasattr(model, key.partition(".")[0]) else f"model.{key}": t for key, t in tensors.items()
    }
    saved = (name for name in config.modules_to_save or () if any(f"{name}." in key for key in tensors))
    config.modules_to_save, config.trainable_token_indices = list(saved) or None, None
    config.task_type = None
    adapted = peft.PeftModel(model, config)
    unexpected, _ = load_adapter_tensors(adapted, tensors)
    if unexpected:
        raise UserError(
            f"The tensor {unexpected[0]} of the adapter {adapter_name} matches nothing in its base model."
        )
    return adapted.merge_and_unload()


def _select_towers(tensors: StateDict, part: TextPart) -> StateDict:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(part.tower_prefixes)}
