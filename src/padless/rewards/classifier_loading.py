"""Opens a sequence classifier, which may be a peft adapter on a language model or on another classifier."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.patches import import_bitsandbytes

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
