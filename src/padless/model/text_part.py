"""A module's two names, where only a multimodal checkpoint's text part is loaded (Qwen3.5, Llama 4)."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class TextPart:
    prefixes: dict[str, str]  # the backbone and the head: our name, and the whole model's
    modules: list[str]  # of the whole model
    others: tuple[str, ...]  # the prefixes of its weights that we do not load

    @classmethod
    def of(cls, model: Any, stored_config: Any) -> "TextPart | None":
        """None if `model` is the whole checkpoint."""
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

    def in_whole(self, name: str) -> str:
        return _renamed(name, self.prefixes)

    def in_text(self, name: str) -> str:
        return _renamed(name, {whole: text for text, whole in self.prefixes.items()})


def _backbone_and_head(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
