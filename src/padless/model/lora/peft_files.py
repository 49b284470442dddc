"""The keys under which an adapter's file must hold its tensors for peft to find them.

As it loads an adapter, peft applies the renamings that transformers has for the family's checkpoints. Some of
those also match a name that is right already. Laguna's `shared_expert.` matches `shared_experts`, so that
peft drops the shared experts' adapters without a word, even from a file that it wrote itself.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

PREFIX = "base_model.model."  # of every key in an adapter's file


def keys_for_peft(model: Any, config: Any, names: Collection[str]) -> dict[str, str]:
    """By each tensor's name in `model`, a key that peft reads as that name. Left out if there is none."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    backwards = [each.reverse_transform() for each in reversed(renamings)]
    spellings: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: rename_source_key(name, backwards, [])[0],  # as in the family's checkpoints
        lambda name: name.replace("language_model.", ""),  # the same, where reversing the rule goes wrong
    ]
    keys: dict[str, str] = {}
    for spelling in spellings:
        tried = {name: spelling(name) for name in names if name not in keys}
        read = _as_peft_reads(model, config, tried.values())
        keys |= {name: key for name, key in tried.items() if name in read}
    return keys


def _as_peft_reads(model: Any, config: Any, keys: Iterable[str]) -> set[str]:
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    tensors = {PREFIX + key: torch.empty(0, 0) for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, tensors)
    return {key.removeprefix(PREFIX) for key in converted}
