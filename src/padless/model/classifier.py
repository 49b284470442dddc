"""A reward model as transformers has it: a language model's backbone under a head with one score."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.source import ADAPTER_CONFIG, explained, read_json, stack
from padless.rewards.classifier_loading import load_classifier

SUFFIX = "ForSequenceClassification"


def is_classifier(config: Any) -> bool:
    return any(name.endswith(SUFFIX) for name in config.architectures or ())


def empty_classifier(config: Any, trust_remote_code: bool) -> Any:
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


def as_classifier(language_model: Any, score: Tensor, pad_id: int, trust_remote_code: bool) -> Any:
    """It shares the language model's backbone and its config. `score` is `[1, hidden]`."""
    model = empty_classifier(config := language_model.config, trust_remote_code)
    config.num_labels, config.architectures = 1, [type(model).__name__]
    # The classifier reads the last token that is not this one.
    config.pad_token_id = config.get_text_config().pad_token_id = pad_id
    model.config = config
    setattr(model, model.base_model_prefix, language_model.base_model)
    model.score.weight = nn.Parameter(score)
    return model.eval()


def stored_score(source: ModelConfig) -> Tensor:
    """The `[1, hidden]` head of a source that is a classifier already, or an adapter that makes one."""
    with explained(source):
        model = load_classifier(source, "auto")
    if model.config.num_labels != 1:
        raise UserError(f"{source.name_or_path} is a classifier, but not a reward model with one score.")
    width = model.score.weight.shape[1]
    with torch.no_grad():  # through its `forward`, since an adapter may wrap it
        return model.score.float()(torch.eye(width)).T.contiguous()


def name_as_classifier(config: Any, source: ModelConfig) -> None:
    """Under a `SEQ_CLS` adapter, the source is a classifier whatever its base's `config` says."""
    adapters = (read_json(layer, ADAPTER_CONFIG) or {} for layer in stack(source)[1:])
    if not is_classifier(config) and any(each.get("task_type") == "SEQ_CLS" for each in adapters):
        config.architectures = [type(config).__name__.removesuffix("Config") + SUFFIX]


def first_score(language_model: Any, seed: int) -> Tensor:
    """Small, so that the first scores are near zero whatever the scale of the hidden states."""
    width = language_model.get_output_embeddings().weight.shape[1]
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) / (width + 1) / 10
