"""Merges peft adapters into a model, and keeps track of what they changed."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.lora.nf4 import nf4_layers, shapes_only
from padless.model.lora.peft_files import PREFIX as PREFIX
from padless.model.lora.peft_files import keys_for_peft
from padless.model.multimodal import TextPart
from padless.model.patches import import_bitsandbytes
from padless.model.source import explain_load_errors
from padless.model.vocabulary import embedding_and_head, resize_vocabulary

# Other initialisations, such as PiSSA's, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class AdapterChanges:
    """How a merged model differs from the base, by module."""

    factors: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=lambda: defaultdict(list))  # A, B
    rows: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    whole: set[str] = field(default_factory=set)  # changed in any other way
    stages: int = 0

    @property
    def are_stacked(self) -> bool:
        """More than the last stage's adapter holds: other stages, or new rows under a layer that it wraps."""
        return self.stages > 1 or not self.rows.keys().isdisjoint({*self.factors, *self.whole})


def read_adapter(model: Any, source: ModelConfig) -> tuple[Any, dict[str, Tensor]]:
    """peft's config, and the tensors."""
    import_bitsandbytes()  # or peft would
    import peft  # slow to import

    name, where = source.name_or_path, {"revision": source.revision}
    with explain_load_errors(source):
        config = peft.PeftConfig.from_pretrained(name, **where)
        renamed = getattr(model, "_checkpoint_conversion_mapping", None)
        stored = peft.load_peft_weights(name, "cpu", key_mapping=renamed, **where)
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "layer_replication", None):
        raise UserError(f"The adapter {name} adds prompts or layers, so it cannot be merged into its base.")
    return config, {key.removeprefix(PREFIX): tensor for key, tensor in stored.items()}


def merge_adapter(model: Any, source: ModelConfig, part: TextPart | None, changes: AdapterChanges) -> Any:
    """Every tensor of the adapter must find its place, and every place its tensor."""
    name, (config, tensors) = source.name_or_path, read_adapter(model, source)
    import peft

    if config.task_type == "SEQ_CLS":  # only its backbone goes here: `stored_score` reads its head
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("score.")}
        config.task_type = "CAUSAL_LM"
    if part:
        tensors = _for_text(part, config, tensors)
    layers = dict(model.named_modules())
    keys = keys_for_peft(model, config, [key for key in tensors if key.partition(".lora_")[0] in layers])
    tensors = {keys.get(key, key): tensor for key, tensor in tensors.items()}
    grown = _fit_vocabulary(model, config, tensors)
    try:
        quantised = nf4_layers(model)
        if quantised:
            _require_plain(name, config, tensors.keys() & {f"{path}.weight" for path in quantised})
        with shapes_only(model):
            adapted = peft.PeftModel(model, config)
        found = peft.set_peft_model_state_dict(adapted, {PREFIX + key: t for key, t in tensors.items()})
        _require_a_match(name, found)
        changes.whole |= _overwritten(model, tensors)
        model = merge_peft_model(adapted, changes)
    except (KeyError, ValueError, RuntimeError, NotImplementedError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise UserError(f"The adapter {name} does not fit its base: {reason}") from error
    if grown and any(end.weight[-grown:].isnan().any() for end in embedding_and_head(model).values()):
        raise UserError(f"The adapter {name} adds {grown} tokens, but lacks their embeddings or head rows.")
    model.has_merged_adapter = True  # so a server that loaded the base has other weights
    return model


def merge_peft_model(adapted: Any, changes: AdapterChanges) -> Any:
    model = adapted.get_base_model()
    _note(model, adapted.peft_config["default"], changes)
    _merge_quantised(model, changes)
    embedding, head = embedding_and_head(model).values()
    rows_are_tied = getattr(getattr(head, "token_adapter", None), "tied_adapter", None)
    if (_plain(embedding) is not embedding or _plain(head) is not head) and not rows_are_tied:
        _untie(model)  # the adapter moves each without the other
    model = adapted.merge_and_unload()
    if not getattr(model.config, "tie_word_embeddings", True):
        _untie(model)
    return model


def _require_plain(name: str, config: Any, replaced: set[str]) -> None:
    is_plain = config.peft_type == "LORA" and config.init_lora_weights in _PLAIN_STARTS
    if replaced or not is_plain or config.use_dora or config.lora_bias or config.bias != "none":
        raise _not_plain(f"the adapter {name}")


def _not_plain(what: str) -> UserError:
    return UserError(
        f"Only plain LoRA can go on layers in 4 bits, and {what} does more. Merge it into an unquantised "
        "base first: a run with train.max_steps=0 saves that model."
    )


def _merge_quantised(model: Any, changes: AdapterChanges) -> None:
    """Their adapters stay factors, beside the 4 bits."""
    for path, layer in nf4_layers(model).items():
        if (name := path.removesuffix(".base_layer")) != path:
            if name in changes.whole:
                raise _not_plain(f"the adapter on {name}")
            layer.nf4 = layer.nf4.plus(*changes.factors[name][-1])
            model.set_submodule(name, layer)


def _note(model: Any, config: Any, changes: AdapterChanges) -> None:
    from peft.tuners import lora
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    changes.stages += 1
    plain = getattr(config, "init_lora_weights", None) in _PLAIN_STARTS and not config.lora_bias
    for name, layer in model.named_modules():
        if isinstance(layer, TrainableTokensWrapper):
            changes.rows[name] |= set(layer.token_adapter.token_indices["default"])
        elif plain and type(layer) in (lora.Linear, lora.Embedding) and not layer.lora_variant:
            if type(layer) is lora.Linear:
                down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            else:
                down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
            changes.factors[name].append((down.detach(), layer.scaling["default"] * up.detach()))
        elif isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper) and not name.endswith(".token_adapter"):
            changes.whole.add(name.partition(".base_layer")[0])


def _overwritten(model: Any, tensors: dict[str, Tensor]) -> set[str]:
    """The modules whose own weights the file holds: biases, and embeddings that were resized."""
    owners = (key.rpartition(".")[0] for key in tensors.keys() & model.state_dict().keys())
    wrappers = (".token_adapter", ".base_layer", ".original_module")
    return {min((owner.partition(wrapper)[0] for wrapper in wrappers), key=len) for owner in owners}


def _require_a_match(name: str, found: Any) -> None:
    # Beside a resized layer peft also stores its wrapper's state, which repeats tensors that did load.
    copies = (".modules_to_save.", ".trainable_tokens_")
    if unplaced := [key for key in found.unexpected_keys if not any(copy in key for copy in copies)]:
        key = unplaced[0].removeprefix(PREFIX).replace(".default", "")
        raise UserError(
            f"{len(unplaced)} keys of the adapter {name} match nothing in its base, such as {key}."
        )
    if missing := [key for key in found.missing_keys if ".lora_" in key]:
        raise UserError(
            f"The adapter {name} lacks {missing[0].removeprefix(PREFIX).replace('.default', '')}."
        )


def _for_text(part: TextPart, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter of the whole model, for its text part. `tower_adapters.py` merges the rest."""
    from peft.tuners.tuners_utils import check_target_module_exists

    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(part.others)}
    is_whole = any(part.to_text_name(key) not in tensors for key in tensors)
    if is_whole and (targets := getattr(config, "target_modules", None)) and targets != "all-linear":
        matched = {
            part.to_text_name(name) for name in part.modules if check_target_module_exists(config, name)
        }
        config.target_modules = matched | (set() if isinstance(targets, str) else set(targets))
    for key in ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern") if is_whole else ():
        if isinstance(names := getattr(config, key, None), dict):
            setattr(config, key, {part.to_text_name(name): value for name, value in names.items()})
        elif names:
            setattr(config, key, [part.to_text_name(name) for name in names])
    return {part.to_text_name(key): tensor for key, tensor in tensors.items()}


@torch.no_grad()
def _fit_vocabulary(model: Any, config: Any, tensors: dict[str, Tensor]) -> int:
    """Resizes the model as the adapter's was. Returns the number of new rows, which are NaN until loaded."""
    inside = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    sizes = [
        len(tensors[key])
        for end in embedding_and_head(model)
        for each in inside
        if (key := f"{end}.{each}") in tensors
    ]
    before = len(model.get_input_embeddings().weight)
    rows = getattr(config, "trainable_token_indices", None) or []
    last = max(chain(*rows.values()) if isinstance(rows, dict) else rows, default=0)
    sizes = sizes or [max(before, last + 1)]
    if sizes[0] == before:
        return 0
    resize_vocabulary(model, sizes[0])
    for end in embedding_and_head(model).values():
        end.weight[before:] = torch.nan
    return max(0, sizes[0] - before)


def _plain(layer: Any) -> Any:
    """The layer inside peft's wrappers."""
    layer = getattr(layer, "original_module", layer)
    return getattr(layer, "base_layer", layer)


def _untie(model: Any) -> None:
    embedding, head = map(_plain, embedding_and_head(model).values())
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
