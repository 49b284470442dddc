"""The keys under which an adapter's file must hold its tensors for peft to find them.

As it loads an adapter, peft applies the renamings that transformers has for the family's checkpoints. Some of
those also match a name that is right already. Laguna's `shared_expert.` matches `shared_experts`, so that
peft drops the shared experts' adapters without a word, even from a file that it wrote itself.
"""

from collections.abc import Iterable
from typing import Any

import torch

PREFIX = "base_model.model."  # of every key in an adapter's file


def keys_for_peft(model: Any, config: Any, names: Iterable[str]) -> dict[str, str]:
    """By each tensor's name in `model`, a key that peft reads as that name. Left out if there is none."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    keys = {name: name for name in names}
    read = _as_peft_reads(model, config, keys)
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    backwards = [each.reverse_transform() for each in reversed(renamings)]
    # The name that the layer has in the family's checkpoints.
    stored = {name: rename_source_key(name, backwards, [])[0] for name in keys if name not in read}
    read |= _as_peft_reads(model, config, stored.values())
    return {name: key for name, key in (keys | stored).items() if name in read}


def _as_peft_reads(model: Any, config: Any, keys: Iterable[str]) -> set[str]:
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    tensors = {PREFIX + key: torch.empty(0, 0) for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, tensors)
    return {key.removeprefix(PREFIX) for key in converted}
