"""`adapter/`: one peft adapter from the base to the trained model, however many stages led there."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.blocks import has_experts
from padless.model.loading import build_meta_model, load_config, load_with_towers
from padless.model.lora.merge import PREFIX, AdapterChanges, read_adapter
from padless.model.lora.peft_files import keys_for_peft
from padless.model.multimodal import TextPart
from padless.model.source import adapter_stack
from padless.model.stored_weights import StateDict, save_safetensors


@dataclass
class ExportedAdapter:
    config: Any
    tensors: dict[str, Tensor]
    layers: list[str]  # the full names of the modules that it wraps, which `config` may abbreviate

    @classmethod
    def of(cls, adapted: Any) -> "ExportedAdapter":
        """The adapter in peft's wrapper, as peft would save it."""
        import peft

        config, layers = adapted.peft_config["default"], adapted.base_model.targeted_module_names
        if has_experts(adapted):  # on loading, peft would take a bare `down_proj` for the experts' too
            config.target_modules = set(layers)
        tensors = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        return cls(config, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}, layers)

    @classmethod
    def stacked(cls, merged: Any, changes: AdapterChanges, tied: bool) -> "ExportedAdapter":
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
        self.tensors |= {part.to_full_name(key): tensor for key, tensor in self.tensors.items()}
        for key in ("target_modules", "modules_to_save", "target_parameters"):
            if names := getattr(self.config, key):
                setattr(self.config, key, sorted({*names, *map(part.to_full_name, names)}))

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
        save_safetensors(copies, folder / "adapter_model.safetensors")


def _held_whole(merged: Any, changes: AdapterChanges, tied: bool) -> set[str]:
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


# MERGED: What another trainer's adapter did to the vision or audio towers, which a run on text does not load.


def adapted_towers(source: ModelConfig) -> tuple[Any, StateDict]:
    """The whole model, and the fp32 tensors of each tower module that the source's adapters change.

    The model is None, and is not loaded, if they change none.
    """
    base, *adapters = adapter_stack(source)
    if not adapters:
        return None, {}
    text = build_meta_model(base, config := load_config(base))
    if not (part := TextPart.find(text, config)):
        return None, {}
    in_towers = []
    for adapter in adapters:
        settings, tensors = read_adapter(text, adapter)
        if found := {key: tensor for key, tensor in tensors.items() if key.startswith(part.others)}:
            in_towers.append((adapter.name_or_path, settings, found))
    if not in_towers:
        return None, {}

    whole = load_with_towers(base)
    before = copy.deepcopy(_of_towers(whole, part))
    for name, settings, tensors in in_towers:
        whole = _merged(whole, name, settings, tensors)
    after = _of_towers(whole, part)
    changed = {name.rpartition(".")[0] for name, tensor in after.items() if not tensor.equal(before[name])}
    return whole, {name: tensor for name, tensor in after.items() if name.rpartition(".")[0] in changed}


def _merged(whole: Any, adapter_name: str, settings: Any, tensors: StateDict) -> Any:
    """The text part's adapters are left as they start, where they change nothing."""
    import peft

    # transformers 4 had the towers at the top of the model, and peft does not rename them.
    tensors = {
        key if hasattr(whole, key.partition(".")[0]) else f"model.{key}": t for key, t in tensors.items()
    }
    saved = (name for name in settings.modules_to_save or () if any(f"{name}." in key for key in tensors))
    settings.modules_to_save, settings.trainable_token_indices = list(saved) or None, None
    settings.task_type = None
    adapted = peft.PeftModel(whole, settings)
    found = peft.set_peft_model_state_dict(adapted, {PREFIX + key: tensor for key, tensor in tensors.items()})
    if found.unexpected_keys:
        key = found.unexpected_keys[0].removeprefix(PREFIX)
        raise UserError(f"The key {key} of the adapter {adapter_name} matches nothing in its base.")
    return adapted.merge_and_unload()


def _of_towers(whole: Any, part: TextPart) -> StateDict:
    return {name: tensor for name, tensor in whole.state_dict().items() if name.startswith(part.others)}
