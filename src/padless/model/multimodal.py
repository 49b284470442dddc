"""Loads the language model of a multimodal checkpoint, dropping its towers where possible.

A tower is a vision or audio encoder. For some families (Qwen3.5, Llama 4) transformers has a class that loads
the text part alone, whose module names differ from the full model's. Others (Mistral 3, Qwen3-VL) load in
full, and padless then drops their towers. Gemma models keep their towers in a run on text, which never runs
them. A run with images loads the vision tower apart from the language model (`model/vision/`).
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from padless.errors import UserError

TOWERS = r"(.*\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\..*"
TRAINED_TOWER = "tower."  # starts the name of each master weight of a trained vision tower


class DroppedTower(nn.Module):
    """A placeholder for a removed vision or audio module, which raises an error if the model calls it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_: Any, **__: Any) -> None:
        raise UserError(
            f"This multimodal model calls its {self.name} module even on text. padless removes vision and "
            "audio modules, so it cannot train this model."
        )


def drop_towers(model: Any) -> Any:
    """Remove, in place, every weight outside the language model's backbone and LM head."""
    if model.get_output_embeddings() is None:
        raise UserError(f"{type(model).__name__} exposes no language-model head, so padless cannot train it.")
    modules = dict(model.named_modules())
    backbone, head = _backbone_and_head(model)
    while not isinstance(modules[backbone], transformers.PreTrainedModel):
        backbone = backbone.rpartition(".")[0]

    def drop_in(module: nn.Module, prefix: str) -> None:
        for name, _ in list(module.named_parameters(recurse=False)):  # such as LLaVA-NeXT's `image_newline`
            setattr(module, name, None)
        for name, child in list(module.named_children()):
            if (path := prefix + name) in (backbone, head):
                continue
            if backbone.startswith(f"{path}.") or head.startswith(f"{path}."):
                drop_in(child, f"{path}.")
            elif list(child.parameters()):
                setattr(module, name, DroppedTower(path))

    if backbone:
        drop_in(model, "")
    return model


def drop_kept_towers(model: Any) -> Any:
    """Drop the towers that a Gemma model keeps. A run with images loads its vision tower separately."""
    return drop_towers(model) if has_towers(model) else model


def has_towers(model: nn.Module) -> bool:
    """Return whether a language model holds the weights of a vision or audio encoder, as Gemma's do."""
    return any(is_in_tower(name) for name, _ in model.named_parameters())


@dataclass(frozen=True)
class TextPart:
    """Maps module names between the loaded text-only model and the checkpoint's full multimodal model."""

    prefixes: dict[str, str]  # the backbone's and the head's names in the text model -> in the full model
    full_modules: list[str]  # the names of all modules of the full model
    tower_prefixes: tuple[str, ...]  # the name prefixes of the full model's weights that are not loaded

    @classmethod
    def find(cls, model: Any, stored_config: Any) -> "TextPart | None":
        """Return the name mapping for a multimodal checkpoint's text-only `model`, or else None."""
        if towers := [module.name for module in model.modules() if isinstance(module, DroppedTower)]:
            towers += [name.removeprefix("model.") for name in towers]  # as transformers 4 named them
            return cls({}, [name for name, _ in model.named_modules()], tuple(f"{name}." for name in towers))
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if type(stored_config) is type(model.config) or type(stored_config) not in classes:
            return None
        with torch.device("meta"):
            full = classes[type(stored_config)](stored_config)
        prefixes = dict(zip(_backbone_and_head(model), _backbone_and_head(full)))
        owners = {f"{name.rpartition('.')[0]}." for name, _ in full.named_parameters()}
        loaded = tuple(f"{prefix}." for prefix in prefixes.values())
        tower_prefixes = tuple(owner for owner in owners if not owner.startswith(loaded))
        return cls(prefixes, [name for name, _ in full.named_modules()], tower_prefixes)

    def to_full_name(self, name: str) -> str:
        """Translate a module or tensor name from the text-only model to the full model."""
        return _replace_prefix(name, self.prefixes)

    def to_text_name(self, name: str) -> str:
        """Translate a module or tensor name from the full model to the text-only model."""
        return _replace_prefix(name, {full: text for text, full in self.prefixes.items()})


def _backbone_and_head(model: Any) -> tuple[str, str]:
    """Return the module names of the language model's backbone and LM head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def is_in_tower(name: str) -> bool:
    """Return whether a module or tensor name belongs to a vision or audio encoder, as Gemma names them."""
    return bool(re.fullmatch(TOWERS, name))
