"""`adapter/`: one peft adapter from the base to the trained model, however many stages led there."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.model.adapter_keys import keys_for_peft
from padless.model.merging import PREFIX, Changes
from padless.model.routers import has_experts
from padless.model.text_part import TextPart


@dataclass
class Adapter:
    config: Any
    tensors: dict[str, Tensor]
    layers: list[str]  # the full names of the modules that it wraps, which `config` may abbreviate

    @classmethod
    def of(cls, adapted: Any) -> "Adapter":
        """The adapter in peft's wrapper, as peft would save it."""
        import peft

        config, layers = adapted.peft_config["default"], adapted.base_model.targeted_module_names
        if has_experts(adapted):  # on loading, peft would take a bare `down_proj` for the experts' too
            config.target_modules = set(layers)
        tensors = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        return cls(config, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}, layers)

    @classmethod
    def stacked(cls, merged: Any, changes: Changes, tied: bool) -> "Adapter":
        """The stages' factors side by side, so their ranks add up. What is not of low rank is held whole."""
        import peft

        whole = _held_whole(merged, changes, tied)
        inside = tuple(f"{name}." for name in whole)
        factors = {name: each for name, each in changes.factors.items() if not f"{name}.".startswith(inside)}
        tensors: dict[str, Tensor] = {}
        if not factors:  # peft needs a layer to adapt, so one is held whole under an adapter of zeros
            name, (inputs, outputs) = next((n, sides) for n in sorted(whole) if (sides := _sides(merged, n)))
            whole.remove(name)
            factors[name] = [(torch.zeros(1, inputs), torch.zeros(outputs, 1))]
            tensors |= merged.get_submodule(name).state_dict(prefix=f"{name}.base_layer.")
        rank = max(sum(len(down) for down, _ in pairs) for pairs in factors.values())
        for name, pairs in factors.items():
            down, up = torch.cat([down for down, _ in pairs]), torch.cat([up for _, up in pairs], 1)
            is_embedding = isinstance(merged.get_submodule(name), nn.Embedding)
            key = f"{name}.lora_embedding_{{}}" if is_embedding else f"{name}.lora_{{}}.weight"
            tensors[key.format("A")] = F.pad(down, (0, 0, 0, rank - len(down)))
            tensors[key.format("B")] = F.pad(up, (0, rank - len(down)))
        for name in whole:
            tensors |= merged.get_submodule(name).state_dict(prefix=f"{name}.")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=rank,
            target_modules=sorted(factors),
            modules_to_save=sorted(whole) or None,
        )
        return cls(config, tensors, sorted(factors))

    def name_as_peft_reads(self, merged: Any) -> None:
        """Call it once all tensors are there. A layer whose factors peft could not find is held whole."""
        keys = keys_for_peft(merged, self.config, self.tensors)
        lost = {re.split(r"\.(?:base_layer|lora_)", key)[0] for key in self.tensors.keys() - keys.keys()}
        inside = tuple(f"{name}." for name in lost)
        self.tensors = {keys[key]: each for key, each in self.tensors.items() if not key.startswith(inside)}
        for name in lost:
            self.tensors |= merged.get_submodule(name).state_dict(prefix=f"{name}.")
        if lost:
            parameters = [name for name in self.config.target_parameters or () if not name.startswith(inside)]
            self.config.target_parameters = parameters or None
            self.config.target_modules = self.layers = sorted(set(self.layers) - lost)
            self.config.modules_to_save = sorted({*lost, *(self.config.modules_to_save or ())})

    def add_rows(self, merged: Any, rows: dict[str, set[int]]) -> None:
        indices, seen = {}, set()
        for name, layer in merged.named_modules():
            if name in rows and f"{name}.weight" not in self.tensors and layer.weight not in seen:
                seen.add(layer.weight)  # peft gives a tied head the embedding's rows
                indices[name.rpartition(".")[2]] = ids = sorted(rows[name])
                self.tensors[f"{name}.token_adapter.trainable_tokens_delta"] = layer.weight.detach()[ids]
        self.config.trainable_token_indices = indices or None

    def fit_whole_model(self, part: TextPart) -> None:
        """Every tensor under both its names: users load such a checkpoint whole, or as a causal model."""
        self.config.target_modules = self.layers  # a short name or a pattern might match in a tower
        self.tensors |= {part.in_whole(key): tensor for key, tensor in self.tensors.items()}
        for key in ("target_modules", "modules_to_save", "target_parameters"):
            if names := getattr(self.config, key):
                setattr(self.config, key, sorted({*names, *map(part.in_whole, names)}))

    def hold_whole(self, tensors: dict[str, Tensor]) -> None:
        """Adds the modules that own these tensors to `modules_to_save`."""
        self.tensors |= tensors
        names = {*(self.config.modules_to_save or ()), *(key.rpartition(".")[0] for key in tensors)}
        self.config.modules_to_save = sorted(names) or None

    def save(self, folder: Path, base: ModelConfig) -> None:
        config = self.config
        config.base_model_name_or_path, config.revision = base.name_or_path, base.revision
        config.inference_mode = True
        config.save_pretrained(folder)
        copies = {PREFIX + key: tensor.contiguous().clone() for key, tensor in self.tensors.items()}
        save_file(copies, folder / "adapter_model.safetensors", {"format": "pt"})


def _held_whole(merged: Any, changes: Changes, tied: bool) -> set[str]:
    """`tied` is about the base."""
    whole = changes.whole | (changes.rows.keys() & changes.factors.keys())
    layers = merged.get_input_embeddings(), merged.get_output_embeddings()
    ends = {name for name, layer in merged.named_modules() if layer in layers}
    # Peft would tie single rows again, and would take one end's file for the other's too.
    if tied and (ends & whole or (changes.rows and layers[0].weight is not layers[1].weight)):
        whole |= ends
    return {name for name in whole if not name.startswith(tuple(f"{other}." for other in whole))}


def _sides(model: Any, name: str) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs."""
    from transformers.pytorch_utils import Conv1D

    layer = model.get_submodule(name)
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else None
