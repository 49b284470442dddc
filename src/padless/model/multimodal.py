"""Training a multimodal checkpoint on text, without holding its vision and audio towers.

For some families (Qwen3.5, Llama 4) transformers has a class that loads the text part alone, and its modules
have other names than in the whole model. Others (Mistral 3, Qwen3-VL) load whole, and we drop their towers.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from padless.errors import UserError


class DroppedTower(nn.Module):
    """Stands where a tower, or its projector, was."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_: Any, **__: Any) -> None:
        raise UserError(
            f"This multimodal model needs its {self.name} even for text, so padless cannot train it."
        )


def drop_towers(model: Any) -> Any:
    """Drops every weight outside the language model's backbone and its head."""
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


@dataclass(frozen=True)
class TextPart:
    prefixes: dict[str, str]  # the backbone and the head: our name, and the whole model's
    modules: list[str]  # of the whole model
    others: tuple[str, ...]  # the prefixes of its weights that we do not load

    @classmethod
    def find(cls, model: Any, stored_config: Any) -> "TextPart | None":
        """None if `model` is the whole checkpoint."""
        if towers := [each.name for each in model.modules() if isinstance(each, DroppedTower)]:
            towers += [name.removeprefix("model.") for name in towers]  # as transformers 4 named them
            return cls({}, [name for name, _ in model.named_modules()], tuple(f"{name}." for name in towers))
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if type(stored_config) is type(model.config) or type(stored_config) not in classes:
            return None
        with torch.device("meta"):
            whole = classes[type(stored_config)](stored_config)
        prefixes = dict(zip(_backbone_and_head(model), _backbone_and_head(whole)))
        owners = {f"{name.rpartition('.')[0]}." for name, _ in whole.named_parameters()}
        loaded = tuple(f"{prefix}." for prefix in prefixes.values())
        others = tuple(owner for owner in owners if not owner.startswith(loaded))
        return cls(prefixes, [name for name, _ in whole.named_modules()], others)

    def to_full_name(self, name: str) -> str:
        return _renamed(name, self.prefixes)

    def to_text_name(self, name: str) -> str:
        return _renamed(name, {whole: text for text, whole in self.prefixes.items()})


def _backbone_and_head(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


TOWERS = r"(.*\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\..*"


def is_in_tower(name: str) -> bool:
    """Of a multimodal model that loads whole, as Gemma's do. Text never reaches it."""
    return bool(re.fullmatch(TOWERS, name))
