"""Reads peft's adapter files, loads their tensors into a model, and finds keys that peft will accept."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from padless.config import ModelConfig
from padless.model.patches import import_bitsandbytes

PREFIX = "base_model.model."  # starts every key in an adapter's file. The functions here add and remove it
# The keys under which an adapter may store a full embedding or head, relative to that layer.
EMBEDDING_SUFFIXES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


def read_adapter(
    source: ModelConfig, key_mapping: dict[str, str] | None = None
) -> tuple[Any, dict[str, Tensor]]:
    """Return an adapter's peft config and its tensors, on the CPU. peft renames keys by `key_mapping`."""
    import_bitsandbytes()
    import peft  # slow to import

    name, revision = source.name_or_path, source.revision
    config = peft.PeftConfig.from_pretrained(name, revision=revision)
    stored = peft.load_peft_weights(name, "cpu", key_mapping=key_mapping, revision=revision)
    return config, {key.removeprefix(PREFIX): tensor for key, tensor in stored.items()}


def load_adapter_tensors(peft_model: Any, tensors: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """Load an adapter's tensors. Return the keys that matched nothing, and the missing LoRA keys.

    peft itself ignores the former, and only warns of the latter.
    """
    import peft

    result = peft.set_peft_model_state_dict(peft_model, {PREFIX + key: t for key, t in tensors.items()})
    unexpected, missing = (
        [key.removeprefix(PREFIX).replace(".default", "") for key in keys]
        for keys in (result.unexpected_keys, result.missing_keys)
    )
    return unexpected, [key for key in missing if ".lora_" in key]


def keys_for_peft(model: Any, config: Any, names: Collection[str]) -> dict[str, str]:
    """Map each tensor name to a key that peft loads under that name. Names with no such key are left out.

    As it loads an adapter, peft applies transformers' renamings for the family's checkpoints, and some of
    those also match a name that is already right. For example, Laguna's `shared_expert.` matches
    `shared_experts`, so peft silently drops those adapters, even from a file that it wrote itself.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    reversed_rules = [rule.reverse_transform() for rule in reversed(renamings)]
    spellings: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: rename_source_key(name, reversed_rules, [])[0],  # as in the family's checkpoints
        lambda name: name.replace("language_model.", ""),  # the same, where reversing the rule goes wrong
    ]
    keys: dict[str, str] = {}
    for spelling in spellings:
        tried = {name: spelling(name) for name in names if name not in keys}
        read = _names_after_loading(model, config, tried.values())
        keys |= {name: key for name, key in tried.items() if name in read}
    return keys


def _names_after_loading(model: Any, config: Any, keys: Iterable[str]) -> set[str]:
    """Return the tensor names that peft would convert these keys to."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    tensors = {PREFIX + key: torch.empty(0, 0) for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, tensors)
    return {key.removeprefix(PREFIX) for key in converted}
