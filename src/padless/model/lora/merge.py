"""Reads peft's adapter files, merges them into a model's weights in place, and records what they changed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.lora.nf4 import nf4_layers, shapes_only
from padless.model.multimodal import TextPart
from padless.model.patches import import_bitsandbytes
from padless.model.source import adapter_stack, explain_load_errors
from padless.model.vocabulary import embedding_and_head, resize_vocabulary

# The values of peft's `init_lora_weights` that leave the base weights unchanged, unlike PiSSA, say.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")

PREFIX = "base_model.model."  # starts every key in an adapter's file. The functions here add and remove it
# The names under which an adapter file may store a full embedding or LM head, relative to that layer.
EMBEDDING_SUFFIXES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")


@dataclass
class AdapterChanges:
    """How a merged model differs from its base, by module name. An export rebuilds one adapter from it."""

    factors: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=lambda: defaultdict(list))  # A, B
    rows: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # token ids
    full_modules: set[str] = field(default_factory=set)  # changed in any other way
    num_adapters: int = 0

    @property
    def are_stacked(self) -> bool:
        """Whether an export must combine the changes into a new adapter, and not just save the last one.

        That is so if several adapters were merged, or if a layer has both changed embedding rows and an
        adapter.
        """
        return self.num_adapters > 1 or not self.rows.keys().isdisjoint({*self.factors, *self.full_modules})


def read_mergeable_adapter(model: Any, source: ModelConfig) -> tuple[Any, dict[str, Tensor]]:
    """Return an adapter's peft config and tensors, or raise a `UserError` if its kind cannot be merged."""
    with explain_load_errors(source):
        config, tensors = read_adapter(source, getattr(model, "_checkpoint_conversion_mapping", None))
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "layer_replication", None):
        raise UserError(
            f"The adapter {source.name_or_path} adds prompts or layers, so it cannot be merged into its base."
        )
    return config, tensors


def merge_adapter(model: Any, source: ModelConfig, part: TextPart | None, changes: AdapterChanges) -> Any:
    """Load the adapter at `source`, merge it into `model`, and return the merged model.

    It is an error if one of the adapter's tensors matches nothing, or if an adapted layer lacks a tensor.
    """
    name = source.name_or_path
    config, tensors = read_mergeable_adapter(model, source)
    import peft  # must come after `import_bitsandbytes`, which reading the adapter calls

    if config.task_type == "SEQ_CLS":  # only its backbone is merged: `load_score_weight` reads its head
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("score.")}
        config.task_type = "CAUSAL_LM"
    if part:
        tensors = _restrict_to_text(part, config, tensors)
    layers = dict(model.named_modules())
    keys = keys_for_peft(model, config, [key for key in tensors if key.partition(".lora_")[0] in layers])
    tensors = {keys.get(key, key): tensor for key, tensor in tensors.items()}
    num_new_tokens = _fit_vocabulary(model, config, tensors)
    try:
        if quantized := nf4_layers(model):
            _require_plain_lora(name, config, tensors.keys() & {f"{path}.weight" for path in quantized})
        with shapes_only(model):
            adapted = peft.PeftModel(model, config)
        _require_matching_keys(name, *load_adapter_tensors(adapted, tensors))
        changes.full_modules |= _overwritten_modules(model, tensors)
        model = merge_peft_model(adapted, changes)
    except (KeyError, ValueError, RuntimeError, NotImplementedError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise UserError(f"The adapter {name} does not fit its base: {reason}") from error
    tables = [layer.weight for layer in embedding_and_head(model).values()]
    if num_new_tokens and any(table[-num_new_tokens:].isnan().any() for table in tables):
        raise UserError(
            f"The adapter {name} adds {num_new_tokens} tokens, but lacks their embeddings or LM-head rows."
        )
    return model


def read_tower_adapters(
    model: Any, source: ModelConfig, prefixes: tuple[str, ...]
) -> list[tuple[str, Any, dict[str, Tensor]]]:
    """Return the arguments of `merge_into_towers` for each adapter at `source` that changes a tower.

    `prefixes` start the names of the towers' tensors.
    """
    found = []
    for adapter in adapter_stack(source)[1:]:
        config, tensors = read_mergeable_adapter(model, adapter)
        if in_towers := {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}:
            found.append((adapter.name_or_path, config, in_towers))
    return found


def merge_into_towers(model: Any, adapter_name: str, config: Any, tensors: dict[str, Tensor]) -> Any:
    """Merge an adapter's vision and audio `tensors` into the full multimodal model.

    The adapter's text weights are not loaded, so the text layers do not change.
    """
    import peft

    # transformers 4 named the vision and audio encoders without the `model.` prefix, and peft does not add
    # it.
    tensors = {
        key if hasattr(model, key.partition(".")[0]) else f"model.{key}": t for key, t in tensors.items()
    }
    saved = (name for name in config.modules_to_save or () if any(f"{name}." in key for key in tensors))
    config.modules_to_save, config.trainable_token_indices = list(saved) or None, None
    config.task_type = None
    adapted = peft.PeftModel(model, config)
    unexpected, _ = load_adapter_tensors(adapted, tensors)
    if unexpected:
        raise UserError(
            f"The tensor {unexpected[0]} of the adapter {adapter_name} matches nothing in its base model."
        )
    return adapted.merge_and_unload()


def merge_peft_model(adapted: Any, changes: AdapterChanges) -> Any:
    """Merge a peft model's adapter into its base, record it in `changes`, and return the base model."""
    model = adapted.get_base_model()
    _record_changes(model, adapted.peft_config["default"], changes)
    _attach_to_nf4_layers(model, changes)
    embedding, head = embedding_and_head(model).values()
    rows_are_tied = getattr(getattr(head, "token_adapter", None), "tied_adapter", None)
    if (_unwrap(embedding) is not embedding or _unwrap(head) is not head) and not rows_are_tied:
        _untie(model)  # the adapter changes the embedding and the head separately
    model = adapted.merge_and_unload()
    if not getattr(model.config, "tie_word_embeddings", True):
        _untie(model)
    return model


def _require_plain_lora(name: str, config: Any, replaced: set[str]) -> None:
    """Raise a `UserError` unless the adapter is standard LoRA, the only kind that 4-bit layers support."""
    is_plain = config.peft_type == "LORA" and config.init_lora_weights in _PLAIN_INITS
    if replaced or not is_plain or config.use_dora or config.lora_bias or config.bias != "none":
        raise _not_plain_error(f"the adapter {name}")


def _not_plain_error(what: str) -> UserError:
    return UserError(
        f"Only plain LoRA can go on layers in 4 bits, and {what} does more. Merge it into an unquantised "
        "base first: a run with train.max_steps=0 saves that model."
    )


def _attach_to_nf4_layers(model: Any, changes: AdapterChanges) -> None:
    """Move the LoRA factors of each NF4 layer into its `Nf4Weight`, and remove peft's wrapper."""
    for path, layer in nf4_layers(model).items():
        if (name := path.removesuffix(".base_layer")) != path:
            if name in changes.full_modules:
                raise _not_plain_error(f"the adapter on {name}")
            layer.nf4 = layer.nf4.with_adapter(*changes.factors[name][-1])
            model.set_submodule(name, layer)


def _record_changes(model: Any, config: Any, changes: AdapterChanges) -> None:
    """Record in `changes` what each peft layer changes: LoRA matrices, embedding rows or a full module."""
    from peft.tuners import lora
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    changes.num_adapters += 1
    plain = getattr(config, "init_lora_weights", None) in _PLAIN_INITS and not config.lora_bias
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
            changes.full_modules.add(name.partition(".base_layer")[0])


def _overwritten_modules(model: Any, tensors: dict[str, Tensor]) -> set[str]:
    """Return the modules whose base weights the adapter's file replaces: biases, and resized embeddings."""
    owners = (key.rpartition(".")[0] for key in tensors.keys() & model.state_dict().keys())
    wrappers = (".token_adapter", ".base_layer", ".original_module")
    return {min((owner.partition(wrapper)[0] for wrapper in wrappers), key=len) for owner in owners}


def _require_matching_keys(name: str, unexpected: list[str], missing: list[str]) -> None:
    # For a resized layer peft also stores its wrapper's state, which repeats tensors that did load.
    duplicates = (".modules_to_save.", ".trainable_tokens_")
    if unmatched := [key for key in unexpected if not any(marker in key for marker in duplicates)]:
        raise UserError(
            f"{len(unmatched)} tensors of the adapter {name} match nothing in its base model, such as "
            f"{unmatched[0]}."
        )
    if missing:
        raise UserError(f"The weights file of the adapter {name} lacks the tensor {missing[0]}.")


def _restrict_to_text(part: TextPart, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename a multimodal adapter's tensors, and its `config` in place, to fit the text-only model.

    The tensors of vision and audio encoders are dropped. `merge_into_towers` merges those, where an encoder
    is loaded or exported.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(part.tower_prefixes)}
    if any(part.to_text_name(key) not in tensors for key in tensors):  # it uses the full model's names
        targets = getattr(config, "target_modules", None)
        if targets and targets != "all-linear":
            matched = [name for name in part.full_modules if check_target_module_exists(config, name)]
            config.target_modules = set(map(part.to_text_name, matched))
            if not isinstance(targets, str):
                config.target_modules |= set(targets)
        for key in ("modules_to_save", "target_parameters", "rank_pattern", "alpha_pattern"):
            if isinstance(names := getattr(config, key, None), dict):
                setattr(config, key, {part.to_text_name(name): value for name, value in names.items()})
            elif names:
                setattr(config, key, [part.to_text_name(name) for name in names])
    return {part.to_text_name(key): tensor for key, tensor in tensors.items()}


@torch.no_grad()
def _fit_vocabulary(model: Any, config: Any, tensors: dict[str, Tensor]) -> int:
    """Resize the model's vocabulary to the adapter's, and return the number of tokens added.

    Their embedding rows are NaN until the adapter's tensors are loaded.
    """
    keys = [f"{name}.{suffix}" for name in embedding_and_head(model) for suffix in EMBEDDING_SUFFIXES]
    stored_sizes = [len(tensors[key]) for key in keys if key in tensors]
    old_size = len(model.get_input_embeddings().weight)
    rows = getattr(config, "trainable_token_indices", None) or []
    last_row = max(chain(*rows.values()) if isinstance(rows, dict) else rows, default=0)
    size = stored_sizes[0] if stored_sizes else max(old_size, last_row + 1)
    if size == old_size:
        return 0
    resize_vocabulary(model, size)
    for layer in embedding_and_head(model).values():
        layer.weight[old_size:] = torch.nan
    return max(0, size - old_size)


def _unwrap(layer: Any) -> Any:
    """Return the layer inside peft's wrappers."""
    layer = getattr(layer, "original_module", layer)
    return getattr(layer, "base_layer", layer)


def _untie(model: Any) -> None:
    embedding, head = map(_unwrap, embedding_and_head(model).values())
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False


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
    """Map each of `names` to the name that an adapter file must use for peft to load it correctly.

    Names for which nothing works are left out. This is needed because peft applies transformers' checkpoint
    renaming rules as it loads an adapter, and some rules also match a name that is already right. For
    example, Laguna's `shared_expert.` matches `shared_experts`, so peft silently drops those adapters, even
    from a file that it wrote itself.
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
    """Return the names that peft would give to an adapter file's tensors `keys` as it loads them."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    tensors = {PREFIX + key: torch.empty(0, 0) for key in keys}
    converted = convert_peft_adapter_state_dict_for_transformers(model, config, tensors)
    return {key.removeprefix(PREFIX) for key in converted}
