"""A model's tokenizer, and its map from tokens to ids."""

from pathlib import Path
from typing import Any

from padless.config import ModelConfig
from padless.errors import UserError, first_line


def load_tokenizer(model: ModelConfig) -> Any:
    from transformers import AutoTokenizer

    name = model.name_or_path
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code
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
    return tokenizer


def other_tokens(ours: Any, theirs: Any) -> str | None:
    """One way in which two tokenizers' maps differ, if they do."""
    here, there = ours.get_vocab(), theirs.get_vocab()
    if not (different := here.items() ^ there.items()):
        return None
    token = min(different, key=lambda item: item[1])[0]
    return (
        f"the id of {token!r} is {there.get(token, 'missing')} there, and {here.get(token, 'missing')} here"
    )
