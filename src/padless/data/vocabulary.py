"""A model's tokenizer, and its map from tokens to ids."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from padless.config import ModelConfig
from padless.errors import UserError, first_line


def load_tokenizer(model: ModelConfig) -> Any:
    """With the model's `add_tokens`."""
    from transformers import AutoTokenizer

    name = model.name_or_path
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist.")
    try:
        # mistral-common's tokenizer, which comes with vLLM, would be chosen, and has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code, mistral_format=False
        )
    except Exception as error:  # the Hub client, the file system and the parsers each have their own
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs to run its own code. Allow it with model.trust_remote_code=true."
            ) from error
        raise UserError(
            f"Cannot load a tokenizer from {name}. Check model.name_or_path, the connection and, for a gated "
            f"model, `hf auth login`.\n{first_line(error)}"
        ) from error
    # Given a config and no vocabulary, transformers builds an empty tokenizer without a word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} holds no tokenizer files.")
    there = tokenizer.get_added_vocab() if model.add_tokens else {}
    add_whole(tokenizer, (token for token in model.add_tokens if token not in there), special=False)
    return tokenizer


def add_whole(tokenizer: Any, tokens: Iterable[str], special: bool) -> None:
    """Decoding may skip a special token. Others stay in the text, as Qwen3's <think> does."""
    from transformers import AddedToken

    if added := [AddedToken(token, special=special, normalized=False) for token in dict.fromkeys(tokens)]:
        tokenizer.add_tokens(added, special_tokens=special)


def new_tokens(model: ModelConfig) -> list[str]:
    """Those of its `add_tokens` that its files do not have as added tokens."""
    there = load_tokenizer(replace(model, add_tokens=[])).get_added_vocab() if model.add_tokens else {}
    return [token for token in model.add_tokens if token not in there]


def other_tokens(ours: Any, theirs: Any) -> str | None:
    """One way in which two tokenizers' maps differ, if they do."""
    here, there = ours.get_vocab(), theirs.get_vocab()
    if not (different := here.items() ^ there.items()):
        return None
    token = min(different, key=lambda item: item[1])[0]
    return (
        f"the id of {token!r} is {there.get(token, 'missing')} there, and {here.get(token, 'missing')} here"
    )
