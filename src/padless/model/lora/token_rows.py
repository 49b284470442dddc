"""Single tokens' rows of the embedding and the head, trained beside LoRA.

Pretraining leaves the tokens that it never saw with near-equal rows, which no change to the blocks can tell
apart. Peft's `trainable_token_indices` would copy the whole table in every pass; we only export in that form.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.chat import ChatTokenizer
from padless.config import LoraConfig
from padless.errors import UserError

# Of the median row's length. SmolLM2-135M's <|im_end|> is at 0.015 in the base, and 0.15 once tuned.
ALIKE = 0.1
CHUNK = 8192


class TokenRows(nn.Module):
    """What is added to the rows `ids`. It hangs on its layer as `token_rows`."""

    ids: Tensor

    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.delta = nn.Parameter(torch.zeros(len(ids), width))
        self.register_buffer("ids", torch.tensor(ids))
        self._disable_adapters = False  # as peft's layers have it


def active_rows(layer: nn.Module) -> TokenRows | None:
    rows = getattr(layer, "token_rows", None)
    return None if rows is None or rows._disable_adapters else rows


def tokens_to_train(lora: LoraConfig, model: Any, chat: ChatTokenizer) -> list[int]:
    """Under `auto`, the template's untrained tokens, if one of them has to end a reply."""
    if lora.tokens != "auto":
        vocabulary, size = chat.tokenizer.get_vocab(), len(model.get_input_embeddings().weight)
        if unknown := [token for token in lora.tokens if vocabulary.get(token, size) >= size]:
            raise UserError(f"lora.tokens: {unknown[0]!r} is not one of the model's tokens.")
        return sorted({vocabulary[token] for token in lora.tokens})
    head, added = model.get_output_embeddings().weight, chat.tokenizer.added_tokens_decoder
    template = str(chat.tokenizer.chat_template)  # some models have several
    used = {n for n, token in added.items() if token.content in template and n < len(head)}
    used.add(end := chat.tokenizer.convert_tokens_to_ids(chat.end_of_turn))
    found = find_untrained_tokens(head, used)
    return found if (chat.stop_ids | {end}) & set(found) else []


@torch.no_grad()
def find_untrained_tokens(table: Tensor, ids: Iterable[int]) -> list[int]:
    """Those whose row is close to another token's, to zero, or to the mean, where new tokens start."""
    index = torch.tensor(sorted(ids))
    rows, total, lengths, distances = table[index].float(), torch.zeros(table.shape[1]), [], []
    for chunk in table.split(CHUNK):
        chunk = chunk.float()
        total += chunk.sum(0)
        lengths.append(chunk.norm(dim=1))
        distances.append(torch.cdist(rows, chunk))
    to_others = torch.cat(distances, 1).scatter_(1, index[:, None], torch.inf).amin(1)
    nearest = torch.stack([to_others, rows.norm(dim=1), (rows - total / len(table)).norm(dim=1)]).amin(0)
    return index[nearest < ALIKE * torch.cat(lengths).median()].tolist()


def add_token_rows(model: Any, ids: list[int]) -> bool:
    """Call it after `add_lora`. False if no rows were added: a layer that LoRA wraps learns its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = getattr(model.config, "tie_word_embeddings", False)
    if in_head := bool(ids) and isinstance(head, nn.Linear):
        head.token_rows = TokenRows(ids, head.in_features)
        head.register_forward_hook(_add_logits)
    # Peft cannot load rows for a tied embedding whose head it wraps.
    if in_embedding := bool(ids) and isinstance(embedding, nn.Embedding) and (in_head or not tied):
        embedding.token_rows = head.token_rows if tied else TokenRows(ids, embedding.embedding_dim)
        embedding.register_forward_hook(_add_embeddings)
    return in_head or in_embedding


@torch.no_grad()
def merge_token_rows(model: Any) -> dict[str, set[int]]:
    """Into the weights. Returns the ids by layer."""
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
