"""Changing the number of rows in a model's embedding and head."""

from typing import Any

import torch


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
            table[before:] = table[:before].mean(0, dtype=torch.float32)
