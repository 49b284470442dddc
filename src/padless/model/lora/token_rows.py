"""Trains the embedding and LM-head rows of a few tokens along with LoRA (`lora.tokens`).

Tokens that pretraining never saw, such as a chat template's, have nearly equal rows, so LoRA on the blocks
cannot learn to tell them apart. peft's `trainable_token_indices` would copy the whole embedding table in
every forward pass, so padless uses that format only for exports.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.chat.tokenizer import ChatTokenizer
from padless.config import LoraConfig
from padless.errors import UserError

# A token counts as untrained if its embedding row is this close to another token's, as a fraction of the
# median row norm. For SmolLM2-135M's <|im_end|> that is 0.015 in the base model, and 0.15 once tuned.
UNTRAINED_DISTANCE = 0.1
CHUNK = 8192  # rows converted to fp32 at a time


class TokenRows(nn.Module):
    """A trainable `[len(ids), width]` offset to the embedding or LM-head rows of the tokens `ids`.

    It is attached to that layer as the submodule `token_rows`.
    """

    ids: Tensor

    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.delta = nn.Parameter(torch.zeros(len(ids), width))
        self.register_buffer("ids", torch.tensor(ids))
        self._disable_adapters = False  # peft's name, so that one switch serves both


def active_rows(layer: nn.Module) -> TokenRows | None:
    """Return the trainable row offsets of an embedding or LM head, or None if it has none enabled."""
    rows = getattr(layer, "token_rows", None)
    return None if rows is None or rows._disable_adapters else rows


def tokens_to_train(lora: LoraConfig, model: Any, chat: ChatTokenizer) -> list[int]:
    """Resolve `lora.tokens` to token ids.

    `auto` gives the chat template's tokens that pretraining left untrained, but only if one of them is a stop
    token. Otherwise it gives none.
    """
    if lora.tokens != "auto":
        vocabulary, size = chat.tokenizer.get_vocab(), len(model.get_input_embeddings().weight)
        if unknown := [token for token in lora.tokens if vocabulary.get(token, size) >= size]:
            raise UserError(f"lora.tokens: {unknown[0]!r} is not one of the model's tokens.")
        return sorted({vocabulary[token] for token in lora.tokens})
    head, added = model.get_output_embeddings().weight, chat.tokenizer.added_tokens_decoder
    template = str(chat.tokenizer.chat_template)  # some models have several
    used = {n for n, token in added.items() if token.content in template and n < len(head)}
    end = chat.tokenizer.convert_tokens_to_ids(chat.end_of_turn)
    used.add(end)
    found = find_untrained_tokens(head, used)
    return found if (chat.stop_ids | {end}) & set(found) else []


@torch.no_grad()
def find_untrained_tokens(table: Tensor, ids: Iterable[int]) -> list[int]:
    """Return those of the token `ids` whose row in the embedding `table` looks untrained.

    Such a row is close to another token's row, to zero, or to the mean of all rows.
    """
    index = torch.tensor(sorted(ids))
    rows, total, lengths, distances = table[index].float(), torch.zeros(table.shape[1]), [], []
    for chunk in table.split(CHUNK):
        chunk = chunk.float()
        total += chunk.sum(0)
        lengths.append(chunk.norm(dim=1))
        distances.append(torch.cdist(rows, chunk))
    to_others = torch.cat(distances, 1).scatter_(1, index[:, None], torch.inf).amin(1)
    nearest = torch.stack([to_others, rows.norm(dim=1), (rows - total / len(table)).norm(dim=1)]).amin(0)
    return index[nearest < UNTRAINED_DISTANCE * torch.cat(lengths).median()].tolist()


def add_token_rows(model: Any, ids: list[int]) -> bool:
    """Make the embedding and LM-head rows of the tokens `ids` trainable. Call it after `add_lora`.

    A layer that LoRA wraps is skipped, since its adapter can learn those rows. Returns whether any layer
    changed.
    """
    if not ids:
        return False
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = getattr(model.config, "tie_word_embeddings", False)
    in_head = isinstance(head, nn.Linear)
    if in_head:
        head.token_rows = TokenRows(ids, head.in_features)
        head.register_forward_hook(_add_logits)
    # If LoRA wraps a tied LM head, peft could not load trained embedding rows, so the embedding gets none.
    in_embedding = isinstance(embedding, nn.Embedding) and (in_head or not tied)
    if in_embedding:
        embedding.token_rows = head.token_rows if tied else TokenRows(ids, embedding.embedding_dim)
        embedding.register_forward_hook(_add_embeddings)
    return in_head or in_embedding


@torch.no_grad()
def merge_token_rows(model: Any) -> dict[str, set[int]]:
    """Add the trained row offsets into the embedding and the LM head, and remove the offsets.

    Returns the ids of the changed tokens, by layer name.
    """
    layers = {name: layer for name, layer in model.named_modules() if active_rows(layer)}
    for layer in {layer.weight.data_ptr(): layer for layer in layers.values()}.values():  # a tied table once
        layer.weight[layer.token_rows.ids] += layer.token_rows.delta
    return {name: set(layer._modules.pop("token_rows").ids.tolist()) for name, layer in layers.items()}


def _add_logits(head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> None:
    if rows := active_rows(head):
        logits.index_add_(-1, rows.ids, F.linear(inputs[0], rows.delta))


def _add_embeddings(embedding: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
    if not (rows := active_rows(embedding)):
        return embedded
    chosen = (inputs[0][..., None] == rows.ids).to(embedded.dtype)
    return embedded + (chosen @ rows.delta * getattr(embedding, "embed_scale", 1)).to(embedded.dtype)
