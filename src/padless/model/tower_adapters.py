"""What another trainer's adapter did to the vision or audio towers, which a run on text does not load."""

import copy
from typing import Any

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.loading import empty_model, load_config, load_with_towers
from padless.model.merging import PREFIX, read_adapter
from padless.model.source import stack
from padless.model.stored_weights import Tensors
from padless.model.text_part import TextPart


def adapted_towers(source: ModelConfig) -> tuple[Any, Tensors]:
    """The whole model, and the fp32 tensors of each tower module that the source's adapters change.

    The model is None, and is not loaded, if they change none.
    """
    base, *adapters = stack(source)
    if not adapters:
        return None, {}
    text = empty_model(base, config := load_config(base))
    if not (part := TextPart.of(text, config)):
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


def _merged(whole: Any, adapter_name: str, settings: Any, tensors: Tensors) -> Any:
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


def _of_towers(whole: Any, part: TextPart) -> Tensors:
    return {name: tensor for name, tensor in whole.state_dict().items() if name.startswith(part.others)}
