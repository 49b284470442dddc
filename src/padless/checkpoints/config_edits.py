"""Edits the starting model's config and tokenizer files to reflect what a run changed.

transformers would save them in its own version's format, which older versions and other tools misread. So
they are edited as plain JSON, and a file with nothing to change keeps its exact bytes.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from padless.errors import UserError
from padless.model.source import PROCESSOR_FILES

Files = dict[str, bytes]  # file contents, by their paths inside a model's folder
Json = dict[str, Any]

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and 4's


@contextmanager
def edit_json(files: Files, name: str) -> Iterator[Json]:
    """Yield the JSON file `files[name]` as a dict, and write it back only if the caller changed it."""
    before = json.loads(files.get(name, b"{}"))
    after = copy.deepcopy(before)
    yield after
    if after != before:
        files[name] = (json.dumps(after, indent=2, ensure_ascii=False) + "\n").encode()


def set_dtype(files: Files, dtype: torch.dtype) -> None:
    """Set the dtype in `config.json` and its sub-configs, as each part of a multimodal model has its own."""

    def set_in(section: Json) -> None:
        section.update({key: name for key in _DTYPE_KEYS if section.get(key)})
        for key, value in section.items():
            if key.endswith("_config") and isinstance(value, dict):
                set_in(value)

    name = str(dtype).removeprefix("torch.")
    with edit_json(files, CONFIG) as config:
        set_in(config)
        if dtype != torch.float32 and not any(map(config.get, _DTYPE_KEYS)):
            config["dtype"] = name


def set_quantization(files: Files, settings: Json | None) -> None:
    """Replace the `quantization_config` in `config.json`, or remove it if `settings` is None."""
    with edit_json(files, CONFIG) as config:
        for section in _sections(config):
            if section.get("quantization_config"):
                del section["quantization_config"]
        if settings:
            config["quantization_config"] = settings


def set_embeddings(files: Files, before: Any, after: Any) -> None:
    """Update `config.json` if training resized the vocabulary or untied the LM head.

    `before` and `after` are the transformers configs of the original and of the trained model.
    """
    with edit_json(files, CONFIG) as config:
        if (size := after.get_text_config().vocab_size) != before.get_text_config().vocab_size:
            for section in _sections(config):
                if "vocab_size" in section or section is _sections(config)[-1]:
                    section["vocab_size"] = size
        if getattr(before, "tie_word_embeddings", False) and not after.tie_word_embeddings:
            for section in _sections(config):
                section["tie_word_embeddings"] = False


def add_stop_ids(files: Files, stop_ids: set[int], base_generation: Json, model_config: Any) -> None:
    """Add the missing `stop_ids` to `eos_token_id` in `config.json` and `generation_config.json`.

    Inference servers read either file. Ids that `base_generation`, the base model's generation config,
    already lists are skipped.
    """
    new = sorted(stop_ids - set(_eos_ids(base_generation)))
    if not new:
        return
    files.setdefault(GENERATION_CONFIG, json.dumps(base_generation).encode())
    with edit_json(files, GENERATION_CONFIG) as generation:
        if missing := [token_id for token_id in new if token_id not in _eos_ids(generation)]:
            generation["eos_token_id"] = [*_eos_ids(generation), *missing]
    with edit_json(files, CONFIG) as config:
        with_eos = [section for section in _sections(config) if _eos_ids(section)]
        for section in with_eos or _sections(config)[-1:]:
            if missing := [token_id for token_id in new if token_id not in _eos_ids(section)]:
                ids = [*_eos_ids(section), *missing]
                section["eos_token_id"] = ids if len(ids) > 1 and _takes_eos_list(model_config) else ids[-1]


def set_reward_head(files: Files, class_name: str, pad_id: int) -> None:
    """Edit `config.json` to describe a one-label sequence classifier of the class `class_name`.

    transformers' classifiers score the last token that is not padding, so `pad_id` is recorded too.
    """
    files.pop(GENERATION_CONFIG, None)
    with edit_json(files, CONFIG) as config:
        config["architectures"] = [class_name]
        if len(config.get("id2label") or ()) != 1 and config.get("num_labels") != 1:
            config.pop("num_labels", None)
            config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        for section in _sections(config):
            section["pad_token_id"] = pad_id


def set_image_settings(files: Files, settings: Json) -> None:
    """Write `data.image_kwargs` into the image processor's config, which either of two files may hold."""
    for name in files.keys() & set(PROCESSOR_FILES):
        with edit_json(files, name) as config:
            section = config.get("image_processor", {}) if name == "processor_config.json" else config
            for outdated in ("min_pixels", "max_pixels") if "size" in settings else ():  # Qwen's override it
                section.pop(outdated, None)
            section |= settings


def set_tokenizer(files: Files, before: Any, after: Any) -> None:
    """Update the tokenizer files with the run's added tokens, chat template and pad token.

    `before` is the tokenizer that `files` describe, and `after` is the one that the run used.
    """
    has_new_tokens = after.get_added_vocab() != before.get_added_vocab()
    if has_new_tokens:
        _add_tokens(files, after)
    processor_template = json.loads(files.get("chat_template.json", b"{}")).get("chat_template")
    has_new_template = after.chat_template != (before.chat_template or processor_template)
    if has_new_template:
        _set_chat_template(files, after.chat_template)
    if (has_new_tokens or has_new_template) and "tokenizer.json" in files:
        files.pop("tekken.json", None)  # with mistral-common, transformers would read it and ignore the edits
    with edit_json(files, TOKENIZER_CONFIG) as config:
        template = getattr(after, "response_template", None)
        if template != getattr(before, "response_template", None):
            config["response_template"] = template
        if after.pad_token != before.pad_token:
            config["pad_token"] = after.pad_token
    if after.pad_token != before.pad_token and "special_tokens_map.json" in files:
        with edit_json(files, "special_tokens_map.json") as special:
            special["pad_token"] = after.pad_token


def _add_tokens(files: Files, tokenizer: Any) -> None:
    """Add the tokenizer's added tokens to each file that lists such tokens."""
    added = tokenizer.added_tokens_decoder
    tokens = {token_id: added[token_id].__getstate__() for token_id in sorted(added)}
    if "tokenizer.json" in files:
        with edit_json(files, "tokenizer.json") as backend:
            listed = {token["id"]: token for token in backend["added_tokens"]}
            listed = {token_id: {"id": token_id} | token for token_id, token in tokens.items()} | listed
            backend["added_tokens"] = [listed[token_id] for token_id in sorted(listed)]
    if "added_tokens.json" in files:
        with edit_json(files, "added_tokens.json") as ids:
            ids |= {token["content"]: token_id for token_id, token in tokens.items()}
    with edit_json(files, TOKENIZER_CONFIG) as config:
        if "added_tokens_decoder" in config or "tokenizer.json" not in files:
            by_id = {str(token_id): token for token_id, token in tokens.items()}
            config["added_tokens_decoder"] = by_id | config.get("added_tokens_decoder", {})


def _set_chat_template(files: Files, template: str | dict[str, str]) -> None:
    """Write the chat template to every file that holds one, so that no reader finds the old one."""
    named = template if isinstance(template, dict) else {"default": template}
    for name in [name for name in files if name.startswith(_NAMED_TEMPLATES)]:
        del files[name]
    for name, text in named.items():
        if Path(name).name != name:
            raise UserError(
                f"The model's chat template {name!r} cannot be saved, because its name is not a plain file "
                "name. Rename the template."
            )
        files[_TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}{name}.jinja"] = text.encode()
    for name in files.keys() & {TOKENIZER_CONFIG, "chat_template.json", "processor_config.json"}:
        with edit_json(files, name) as config:
            if "chat_template" in config and name == TOKENIZER_CONFIG and len(named) > 1:
                config["chat_template"] = [{"name": key, "template": text} for key, text in named.items()]
            elif "chat_template" in config:
                config["chat_template"] = named["default"]


def _sections(config: Json) -> list[Json]:
    """Return the config itself and then, for a multimodal model, its `text_config`."""
    return [config, *filter(None, [config.get("text_config")])]


def _eos_ids(config: Json) -> list[int]:
    ids = config.get("eos_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _takes_eos_list(config: Any) -> bool:
    """Return whether the config accepts a list of EOS ids. A few families, such as Inkling, take only one."""
    try:
        copy.deepcopy(config.get_text_config()).eos_token_id = [0, 1]
    except StrictDataclassError:
        return False
    return True
