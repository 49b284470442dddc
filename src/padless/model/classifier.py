"""Builds and loads reward models in transformers' format: a backbone under a `score` head with one output."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.lora.merge import EMBEDDING_SUFFIXES, PREFIX, load_adapter_tensors, read_adapter
from padless.model.source import (
    ADAPTER_CONFIG,
    adapter_stack,
    copy_without_quantization,
    explain_load_errors,
    read_json,
)

SUFFIX = "ForSequenceClassification"
HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")  # each is [labels, hidden]


def is_classifier(config: Any) -> bool:
    """Return whether a transformers config names a sequence classifier as its architecture."""
    return any(name.endswith(SUFFIX) for name in config.architectures or ())


def build_meta_classifier(config: Any, trust_remote_code: bool) -> Any:
    """Build a one-label classifier on the meta device.

    Raises `UserError` for a model family whose classification head is not one linear layer without a bias.
    """
    config = copy_without_quantization(config)
    config.num_labels = 1
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForSequenceClassification.from_config(
                config, trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        raise UserError(
            f"transformers has no sequence classifier for {config.model_type} models, so it could not load a "
            "reward model trained from this one. Use another model family."
        ) from error
    backbone = set(model.base_model.parameters())
    head = [name for name, parameter in model.named_parameters() if parameter not in backbone]
    if head != ["score.weight"]:
        raise UserError(
            f"{type(model).__name__} cannot be trained as a reward model: padless needs a classification "
            "head that is one linear layer named `score`, without a bias."
        )
    return model


def build_classifier(language_model: Any, score: Tensor, pad_id: int, trust_remote_code: bool) -> Any:
    """Build a classifier that shares the language model's backbone and config. `score` is `[1, hidden]`."""
    config = language_model.config
    model = build_meta_classifier(config, trust_remote_code)
    config.num_labels, config.architectures = 1, [type(model).__name__]
    # transformers' classifier scores the last token that is not the pad token.
    config.pad_token_id = config.get_text_config().pad_token_id = pad_id
    model.config = config
    setattr(model, model.base_model_prefix, language_model.base_model)
    model.score.weight = nn.Parameter(score)
    return model.eval()


def load_score_weight(source: ModelConfig) -> Tensor:
    """Return the `[1, hidden]` score weight of the reward model, or reward-model adapter, at `source`."""
    with explain_load_errors(source):
        model = load_classifier(source, "auto")
    if model.config.num_labels != 1:
        raise UserError(f"{source.name_or_path} is a classifier, but not a reward model with one score.")
    width = model.score.weight.shape[1]
    with torch.no_grad():  # through its `forward`, since an adapter may wrap it
        return model.score.float()(torch.eye(width)).T.contiguous()


def mark_classifier_adapter(config: Any, source: ModelConfig) -> None:
    """Set the architecture in a base model's `config` to a classifier, if a `SEQ_CLS` adapter sits on it."""
    adapters = (read_json(layer, ADAPTER_CONFIG) or {} for layer in adapter_stack(source)[1:])
    if not is_classifier(config) and any(adapter.get("task_type") == "SEQ_CLS" for adapter in adapters):
        config.architectures = [type(config).__name__.removesuffix("Config") + SUFFIX]


def init_score_weight(language_model: Any, seed: int) -> Tensor:
    """Return a small random `[1, hidden]` weight for a score or value head, whose outputs start near 0."""
    width = language_model.get_output_embeddings().weight.shape[1]
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) / (width + 1) / 10


def load_classifier(source: ModelConfig, dtype: torch.dtype | str) -> Any:
    """Load a sequence classifier, which may be a peft adapter on a language model or on another classifier.

    An adapter is not merged, so that the scores equal peft's in any precision.
    """
    base, config, tensors = source, None, dict[str, Tensor]()
    if transformers.utils.find_adapter_config_file(source.name_or_path, revision=source.revision):
        config, tensors = read_adapter(source)
        base = _adapter_base(source, config)

    # peft does not store the number of labels, and a language model's config has the default of 2.
    heads = [tensors[name] for name in HEADS if name in tensors]
    labels = {"num_labels": len(heads[0])} if heads else {}
    model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        base.name_or_path,
        revision=base.revision,
        trust_remote_code=base.trust_remote_code,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=bool(labels),
        **labels,
    )
    untrained = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
    if missing := untrained - tensors.keys():
        raise UserError(
            f"{source.name_or_path} is not a trained sequence classifier: it has no {min(missing)}."
        )
    if config:
        _add_adapter(model, source.name_or_path, config, tensors)
    return model.eval()


def load_classifier_tokenizer(source: ModelConfig, **options: Any) -> Any:
    """Load a classifier's tokenizer. An adapter without one uses its base model's."""
    name = source.name_or_path
    if transformers.utils.find_adapter_config_file(name) and not transformers.utils.cached_file(
        name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
    ):
        import peft

        source = _adapter_base(source, peft.PeftConfig.from_pretrained(name))
    return transformers.AutoTokenizer.from_pretrained(
        source.name_or_path, revision=source.revision, mistral_format=False, **options
    )


def _adapter_base(adapter: ModelConfig, config: Any) -> ModelConfig:
    """Return a `ModelConfig` that locates an adapter's base model. `config` is the adapter's peft config."""
    name = adapter.base or config.base_model_name_or_path
    if not name:
        raise UserError(
            f"The adapter {adapter.name_or_path} does not name its base model. Set base_model_name_or_path "
            "in its adapter_config.json."
        )
    revision = adapter.base_revision or (None if adapter.base else config.revision)
    return replace(adapter, name_or_path=name, revision=revision, base=None, base_revision=None)


def _add_adapter(model: Any, name: str, config: Any, tensors: dict[str, Tensor]) -> None:
    """Load a peft adapter into the classifier, or raise a `UserError` if its tensors do not fit."""
    import peft

    if config.is_prompt_learning:
        raise UserError(
            f"The adapter {name} uses prompt learning, which padless does not support in a reward model."
        )
    embedding = next(path for path, layer in model.named_modules() if layer is model.get_input_embeddings())
    for suffix in EMBEDDING_SUFFIXES:
        if (table := tensors.get(f"{embedding}.{suffix}")) is not None:  # it was trained with added tokens
            model.resize_token_embeddings(len(table), mean_resizing=False)
    adapted = peft.PeftModelForSequenceClassification(model, config)
    try:
        unexpected, missing = load_adapter_tensors(adapted, tensors)
    except KeyError as error:
        tensor = error.args[0].removeprefix(PREFIX)
        raise UserError(f"The weights file of the adapter {name} lacks the tensor {tensor}.") from error
    if unmatched := [key for key in (*unexpected, *missing) if ".lora_" in key]:
        raise UserError(
            f"The adapter {name} does not fit its base model: the LoRA tensor {unmatched[0]} is missing from "
            "the adapter's file, or matches no layer of the model."
        )
