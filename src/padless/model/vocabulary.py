"""Adds new tokens to a model, and resizes its embedding and LM head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from padless.chat.tokenizer import load_tokenizer
from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.source import tokenizer_source

CHUNK = 8192  # rows converted to fp64 at a time


@torch.no_grad()
def resize_vocabulary(model: Any, rows: int) -> None:
    """Resize the embedding and the LM head to `rows` tokens, filling new rows with the mean of the old.

    That makes the new tokens unlikely, and their rows the same on every rank.
    """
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
    """Add the tokens of `model.add_tokens` to the embedding and the LM head. Return the changed row ids.

    A new token's row starts halfway between the mean of all rows and the mean row of the tokens that its text
    was split into before. So it is related to those tokens but less likely. If the embedding already has an
    unused row for the token, that row is overwritten.
    """
    if not source.add_tokens:
        return set()
    files = tokenizer_source(source)
    old_tokenizer, tokenizer = load_tokenizer(replace(files, add_tokens=[])), load_tokenizer(files)
    ids = dict(zip(source.add_tokens, tokenizer.convert_tokens_to_ids(source.add_tokens)))
    old_rows = len(model.get_input_embeddings().weight)
    num_known, rows = min(old_rows, len(old_tokenizer)), max(old_rows, max(ids.values()) + 1)
    if rows > old_rows and getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None):
        raise UserError(
            f"model.add_tokens: {source.name_or_path} has per-layer embedding tables, which padless cannot "
            "resize. Use one of its unused tokens instead."
        )
    resize_vocabulary(model, rows)

    new = {token: token_id for token, token_id in ids.items() if token_id >= num_known}
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        mean = _mean(table[:num_known])
        for token, token_id in new.items():
            spelling = old_tokenizer.encode(token, add_special_tokens=False)
            pieces = [piece for piece in spelling if piece < num_known]
            table[token_id] = (mean + _mean(table[pieces])) / 2 if pieces else mean
    return {*new.values(), *range(old_rows, rows)}


def _mean(rows: Tensor) -> Tensor:
    """Return the mean row, summed in fp64 so that it rounds the same on any number of threads."""
    sums = [chunk.sum(0, dtype=torch.float64) for chunk in rows.split(CHUNK)]
    return torch.stack(sums).sum(0) / len(rows)


def embedding_and_head(model: Any) -> dict[str, Any]:
    """Return the model's input embedding and LM head, in that order, by module name."""
    names = {module: name for name, module in model.named_modules()}
    return {names[layer]: layer for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
