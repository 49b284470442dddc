"""New tokens, and the number of rows in a model's embedding and head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from padless.chat.tokenizer import load_tokenizer
from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.source import tokenizer_source

CHUNK = 8192


@torch.no_grad()
def resize_vocabulary(model: Any, rows: int) -> None:
    """New rows are the mean of the others. Their tokens are then unlikely, and the same on every rank."""
    before = len(model.get_input_embeddings().weight)
    if rows == before:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for table in layer.parameters():
            table[before:] = _mean(table[:before])


@torch.no_grad()
def add_tokens(model: Any, source: ModelConfig) -> set[int]:
    """Gives the source's `add_tokens` their rows. Returns the ids of all rows that it made or changed.

    A new token starts halfway between the mean token and the pieces that spelt it so far: related to them,
    less likely than they are, and whatever a spare row held.
    """
    if not source.add_tokens:
        return set()
    files = tokenizer_source(source)
    earlier, tokenizer = load_tokenizer(replace(files, add_tokens=[])), load_tokenizer(files)
    ids = dict(zip(source.add_tokens, tokenizer.convert_tokens_to_ids(source.add_tokens)))
    before = len(model.get_input_embeddings().weight)
    known, rows = min(before, len(earlier)), max(before, max(ids.values()) + 1)
    if rows > before and getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None):
        raise UserError(
            f"model.add_tokens: {source.name_or_path} has embeddings in every layer, which cannot grow. "
            "Use one of its unused tokens."
        )
    resize_vocabulary(model, rows)

    new = {token: number for token, number in ids.items() if number >= known}
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        mean = _mean(table[:known])
        for token, number in new.items():
            pieces = [each for each in earlier.encode(token, add_special_tokens=False) if each < known]
            table[number] = (mean + _mean(table[pieces])) / 2 if pieces else mean
    return {*new.values(), *range(before, rows)}


def _mean(rows: Tensor) -> Tensor:
    """In fp64, so that it rounds alike on any number of threads."""
    sums = [chunk.sum(0, dtype=torch.float64) for chunk in rows.split(CHUNK)]
    return torch.stack(sums).sum(0) / len(rows)


def embedding_and_head(model: Any) -> dict[str, Any]:
    names = {module: name for name, module in model.named_modules()}
    return {names[end]: end for end in (model.get_input_embeddings(), model.get_output_embeddings())}
