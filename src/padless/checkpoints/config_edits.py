"""Writes what a run changed into the source's configs and tokenizer files.

transformers would save them anew in its own version's form, which older versions and other tools misread. So
they are edited as plain JSON, and a file with nothing to change keeps its bytes.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from padless.checkpoints.source_files import Files
from padless.errors import UserError

Json = dict[str, Any]

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and 4's


@contextmanager
def edit_json(files: Files, name: str) -> Iterator[Json]:
    before = json.loads(files.get(name, b"{}"))
    yield (after := copy.deepcopy(before))
    if after != before:
        files[name] = (json.dumps(after, indent=2, ensure_ascii=False) + "\n").encode()


def set_dtype(files: Files, dtype: torch.dtype) -> None:
    """Sub-configs too, since transformers loads each part of a multimodal model in its own dtype."""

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
    with edit_json(files, CONFIG) as config:
        for section in _sections(config):
            if section.get("quantization_config"):
                del section["quantization_config"]
        if settings:
            config["quantization_config"] = settings


def set_embeddings(files: Files, before: Any, after: Any) -> None:
    """The vocabulary may have been resized, and the head untied. Both arguments are transformers' configs."""
    with edit_json(files, CONFIG) as config:
        if (size := after.get_text_config().vocab_size) != before.get_text_config().vocab_size:
            for section in _sections(config):
                if "vocab_size" in section or section is _sections(config)[-1]:
                    section["vocab_size"] = size
        if getattr(before, "tie_word_embeddings", False) and not after.tie_word_embeddings:
            for section in _sections(config):
                section["tie_word_embeddings"] = False


def add_stop_ids(files: Files, stop_ids: set[int], base_generation: Json, model_config: Any) -> None:
    """Ids at which the base model would not stop go into both configs, since servers read either.

    `files` may hold an adapter's generation config, to which an earlier run added them.
    """
    new = sorted(stop_ids - set(_eos_ids(base_generation)))
    if not new:
        return
    files.setdefault(GENERATION_CONFIG, json.dumps(base_generation).encode())
    with edit_json(files, GENERATION_CONFIG) as generation:
        if missing := [each for each in new if each not in _eos_ids(generation)]:
            generation["eos_token_id"] = [*_eos_ids(generation), *missing]
    with edit_json(files, CONFIG) as config:
        for section in [each for each in _sections(config) if _eos_ids(each)] or _sections(config)[-1:]:
            if missing := [each for each in new if each not in _eos_ids(section)]:
                ids = [*_eos_ids(section), *missing]
                section["eos_token_id"] = ids if ids[1:] and _takes_eos_list(model_config) else ids[-1]


def set_reward_head(files: Files, class_name: str, pad_id: int) -> None:
    """The classifier has one label, and scores the last token that is not `pad_id`."""
    files.pop(GENERATION_CONFIG, None)
    with edit_json(files, CONFIG) as config:
        config["architectures"] = [class_name]
        if len(config.get("id2label") or ()) != 1 and config.get("num_labels") != 1:
            config.pop("num_labels", None)
            config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        for section in _sections(config):
            section["pad_token_id"] = pad_id


def set_tokenizer(files: Files, before: Any, after: Any) -> None:
    """`before` is the tokenizer that the files hold, and `after` the run's."""
    if has_new_tokens := after.get_added_vocab() != before.get_added_vocab():
        _add_tokens(files, after)
    of_processor = json.loads(files.get("chat_template.json", b"{}")).get("chat_template")
    if has_new_template := after.chat_template != (before.chat_template or of_processor):
        _set_chat_template(files, after.chat_template)
    if (has_new_tokens or has_new_template) and "tokenizer.json" in files:
        files.pop("tekken.json", None)  # with mistral-common, transformers would read it and ignore the edits
    with edit_json(files, TOKENIZER_CONFIG) as config:
        if (template := getattr(after, "response_template", None)) != getattr(
            before, "response_template", None
        ):
            config["response_template"] = template
        if after.pad_token != before.pad_token:
            config["pad_token"] = after.pad_token
    if after.pad_token != before.pad_token and "special_tokens_map.json" in files:
        with edit_json(files, "special_tokens_map.json") as special:
            special["pad_token"] = after.pad_token


def _add_tokens(files: Files, tokenizer: Any) -> None:
    """To each file that lists added tokens."""
    tokens = {
        number: token.__getstate__() for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    if "tokenizer.json" in files:
        with edit_json(files, "tokenizer.json") as backend:
            listed = {token["id"]: token for token in backend["added_tokens"]}
            listed = {number: {"id": number} | token for number, token in tokens.items()} | listed
            backend["added_tokens"] = [listed[number] for number in sorted(listed)]
    if "added_tokens.json" in files:
        with edit_json(files, "added_tokens.json") as ids:
            ids |= {token["content"]: number for number, token in tokens.items()}
    with edit_json(files, TOKENIZER_CONFIG) as config:
        if "added_tokens_decoder" in config or "tokenizer.json" not in files:
            listed = config.get("added_tokens_decoder", {})
            config["added_tokens_decoder"] = {str(number): token for number, token in tokens.items()} | listed


def _set_chat_template(files: Files, template: str | dict[str, str]) -> None:
    """In every place that holds a template, so that no reader finds the old one."""
    named = template if isinstance(template, dict) else {"default": template}
    for name in [name for name in files if name.startswith(_NAMED_TEMPLATES)]:
        del files[name]
    for name, text in named.items():
        if Path(name).name != name:
            raise UserError(f"The model's chat template {name!r} cannot be saved: its name is a path.")
        files[_TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}{name}.jinja"] = text.encode()
    for name in files.keys() & {TOKENIZER_CONFIG, "chat_template.json", "processor_config.json"}:
        with edit_json(files, name) as config:
            if "chat_template" in config and name == TOKENIZER_CONFIG and len(named) > 1:
                config["chat_template"] = [{"name": key, "template": text} for key, text in named.items()]
            elif "chat_template" in config:
                config["chat_template"] = named["default"]


def _sections(config: Json) -> list[Json]:
    """The whole config and then, if the model is multimodal, that of its language model."""
    return [config, *filter(None, [config.get("text_config")])]


def _eos_ids(config: Json) -> list[int]:
    ids = config.get("eos_token_id")
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _takes_eos_list(config: Any) -> bool:
    """A few families, such as Inkling, would refuse to load a config with several."""
    try:
        copy.deepcopy(config.get_text_config()).eos_token_id = [0, 1]
    except StrictDataclassError:
        return False
    return True
