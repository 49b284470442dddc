"""A reward model as transformers has it: a language model's backbone under a head with one score."""

import copy
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.patches import import_bitsandbytes
from padless.model.source import ADAPTER_CONFIG, adapter_stack, explain_load_errors, read_json

SUFFIX = "ForSequenceClassification"


def is_classifier(config: Any) -> bool:
    return any(name.endswith(SUFFIX) for name in config.architectures or ())


def build_meta_classifier(config: Any, trust_remote_code: bool) -> Any:
    """On the meta device. Refuses a family whose classifier is more than `score` on the backbone."""
    config = copy.deepcopy(config)
    config.num_labels = 1
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForSequenceClassification.from_config(
                config, trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        raise UserError(
            f"transformers has no sequence classifier for {config.model_type} models, "
            "so it could not open this one as a reward model."
        ) from error
    backbone = set(model.base_model.parameters())
    if [name for name, each in model.named_parameters() if each not in backbone] != ["score.weight"]:
        raise UserError(f"{type(model).__name__} has a head that is not one row of weights.")
    return model


def build_classifier(language_model: Any, score: Tensor, pad_id: int, trust_remote_code: bool) -> Any:
    """It shares the language model's backbone and its config. `score` is `[1, hidden]`."""
    model = build_meta_classifier(config := language_model.config, trust_remote_code)
    config.num_labels, config.architectures = 1, [type(model).__name__]
    # The classifier reads the last token that is not this one.
    config.pad_token_id = config.get_text_config().pad_token_id = pad_id
    model.config = config
    setattr(model, model.base_model_prefix, language_model.base_model)
    model.score.weight = nn.Parameter(score)
    return model.eval()


def load_score_weight(source: ModelConfig) -> Tensor:
    """The `[1, hidden]` head of a source that is a classifier already, or an adapter that makes one."""
    with explain_load_errors(source):
        model = load_classifier(source, "auto")
    if model.config.num_labels != 1:
        raise UserError(f"{source.name_or_path} is a classifier, but not a reward model with one score.")
    width = model.score.weight.shape[1]
    with torch.no_grad():  # through its `forward`, since an adapter may wrap it
        return model.score.float()(torch.eye(width)).T.contiguous()


def name_as_classifier(config: Any, source: ModelConfig) -> None:
    """Under a `SEQ_CLS` adapter, the source is a classifier whatever its base's `config` says."""
    adapters = (read_json(layer, ADAPTER_CONFIG) or {} for layer in adapter_stack(source)[1:])
    if not is_classifier(config) and any(each.get("task_type") == "SEQ_CLS" for each in adapters):
        config.architectures = [type(config).__name__.removesuffix("Config") + SUFFIX]


def init_score_weight(language_model: Any, seed: int) -> Tensor:
    """Small, so that the first scores are near zero whatever the scale of the hidden states."""
    width = language_model.get_output_embeddings().weight.shape[1]
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) / (width + 1) / 10


# MERGED: Opens a sequence classifier, which may be a peft adapter on a language model or on another classifier.

PREFIX = "base_model.model."  # of every key in an adapter's file
HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")  # each is [labels, hidden]


def load_classifier(source: ModelConfig, dtype: torch.dtype | str) -> Any:
    """An adapter stays unmerged, so that the scores are peft's in any precision."""
    base, config, tensors = source, None, dict[str, torch.Tensor]()
    if transformers.utils.find_adapter_config_file(source.name_or_path, revision=source.revision):
        import_bitsandbytes()  # or peft would
        import peft  # slow to import

        config = peft.PeftConfig.from_pretrained(source.name_or_path, revision=source.revision)
        tensors = peft.load_peft_weights(source.name_or_path, "cpu", revision=source.revision)
        base = _base_of(source, config)

    # peft does not store the number of labels, and a language model's config has the default of 2.
    heads = [tensors[PREFIX + name] for name in HEADS if PREFIX + name in tensors]
    labels = {"num_labels": len(heads[0])} if heads else {}
    model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
        base.name_or_path,
        revision=base.revision,
        trust_remote_code=base.trust_remote_code,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=bool(labels),
        **labels,
    )
    untrained = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    if missing := [key for key in untrained if PREFIX + key not in tensors]:
        raise UserError(
            f"{source.name_or_path} is not a trained sequence classifier: it has no {min(missing)}."
        )
    if config:
        _add_adapter(model, source.name_or_path, config, tensors)
    return model.eval()


def load_classifier_tokenizer(source: ModelConfig, **options: Any) -> Any:
    """An adapter with no tokenizer beside it has its base's."""
    name = source.name_or_path
    if transformers.utils.find_adapter_config_file(name) and not transformers.utils.cached_file(
        name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
    ):
        import peft

        source = _base_of(source, peft.PeftConfig.from_pretrained(name))
    return transformers.AutoTokenizer.from_pretrained(
        source.name_or_path, revision=source.revision, mistral_format=False, **options
    )


def _base_of(adapter: ModelConfig, config: Any) -> ModelConfig:
    name = adapter.base or config.base_model_name_or_path
    if not name:
        raise UserError(f"The adapter {adapter.name_or_path} has no base_model_name_or_path in its config.")
    revision = adapter.base_revision or (None if adapter.base else config.revision)
    return replace(adapter, name_or_path=name, revision=revision, base=None, base_revision=None)


def _add_adapter(model: Any, name: str, config: Any, tensors: dict[str, torch.Tensor]) -> None:
    """In place. peft itself would pass over a key that matches nothing, and only warn of a missing one."""
    import peft

    if config.is_prompt_learning:
        raise UserError(
            f"The adapter {name} adds a prompt, which padless does not support in a reward model."
        )
    embedding = next(path for path, part in model.named_modules() if part is model.get_input_embeddings())
    for inside in ("", "base_layer.", "token_adapter.base_layer."):  # it was trained with added tokens
        if (table := tensors.get(f"{PREFIX}{embedding}.{inside}weight")) is not None:
            model.resize_token_embeddings(len(table), mean_resizing=False)
    adapted = peft.PeftModelForSequenceClassification(model, config)
    try:
        found = peft.set_peft_model_state_dict(adapted, tensors)
    except KeyError as error:
        raise UserError(f"The adapter {name} lacks {error.args[0].removeprefix(PREFIX)}.") from error
    unmatched = [key for key in (*found.unexpected_keys, *found.missing_keys) if ".lora_" in key]
    if unmatched:
        key = unmatched[0].removeprefix(PREFIX).replace(".default", "")
        raise UserError(f"The adapter {name} does not fit its base: only one of them has {key}.")
