"""The keys and values, in pages. `pages.py` knows whose they are."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from padless.kernels.attention import AttentionLayer
from padless.layout.inputs import upload

SWAP_BYTES = 2**26  # moved at a time


class LayerKVCache(NamedTuple):
    keys: Tensor  # [pages, heads, page size, dim]
    values: Tensor
    key_vectors: Tensor  # [all, dim]: the same memory, in its own order
    value_vectors: Tensor
    borrowed: bool = False  # an earlier layer's, which has written them


class SlotMapping:
    """Where some tokens lie. A token's slot is its page's index times the page size, plus its offset."""

    def __init__(self, slots: Tensor) -> None:  # [tokens]
        self._slots = slots
        self._vectors: dict[int, Tensor] = {}  # by the number of heads

    def write(self, layer: LayerKVCache, key: Tensor, value: Tensor) -> None:  # [1, heads, tokens, dim] each
        if layer.borrowed:
            return
        vectors = self._vectors_in(layer.keys)
        layer.key_vectors.index_copy_(0, vectors, key.transpose(1, 2).flatten(0, 2))
        layer.value_vectors.index_copy_(0, vectors, value.transpose(1, 2).flatten(0, 2))

    def read(self, layer: LayerKVCache) -> list[Tensor]:  # [1, heads, tokens, dim] each
        vectors, heads = self._vectors_in(layer.keys), layer.keys.shape[1]
        return [
            flat.index_select(0, vectors).view(1, -1, heads, flat.shape[1]).transpose(1, 2)
            for flat in (layer.key_vectors, layer.value_vectors)
        ]

    def _vectors_in(self, states: Tensor) -> Tensor:  # [tokens * heads]
        _, heads, page_size, dim = states.shape
        if heads not in self._vectors:
            by_page, by_head, by_offset, _ = (stride // dim for stride in states.stride())
            firsts = self._slots // page_size * by_page + self._slots % page_size * by_offset
            self._vectors[heads] = (
                firsts[:, None] + torch.arange(heads, device=firsts.device) * by_head
            ).flatten()
        return self._vectors[heads]


class KVCache:
    """Its memory is not touched until a page is cleared, so on a CPU an unused page costs nothing."""

    def __init__(
        self, shapes: list[AttentionLayer], pages: int, page_size: int, like: Tensor, heads_last: bool
    ) -> None:
        """With `heads_last` a token's heads are adjacent in memory, as FlashAttention reads them."""
        self.device = like.device
        kinds = _kinds(shapes)
        # Layers of one shape are one tensor, [layers, pages, ...], so that a page moves in a few calls.
        stacks = {
            (heads, dim): like.new_empty(count, pages, heads * page_size, dim)
            for (heads, dim), count in Counter(kinds).items()
        }
        unused = {kind: iter(stack.unbind()) for kind, stack in stacks.items()}

        def by_head(states: Tensor) -> Tensor:
            if heads_last:
                return states.unflatten(1, (page_size, -1)).transpose(1, 2)
            return states.unflatten(1, (-1, page_size))

        self.layers: list[LayerKVCache] = []
        for shape in shapes:
            if shape.kv_source is None:
                keys, values = (next(unused[kind]) for kind in _kinds([shape]))
                layer = LayerKVCache(by_head(keys), by_head(values), keys.flatten(0, 1), values.flatten(0, 1))
            else:
                layer = self.layers[shape.kv_source]._replace(borrowed=True)
            self.layers.append(layer)
        self._stacks = list(stacks.values())
        self.nbytes = sum(stack.nbytes for stack in self._stacks)

    def clear(self, start: int, stop: int) -> None:
        """Before a page's first use. What lies past its tokens is multiplied by zero, so must be finite."""
        for stack in self._stacks if stop > start else ():
            stack[:, start:stop] = 0

    def swap(self, pairs: list[tuple[int, int]]) -> None:
        """No page may be in two pairs."""
        for stack in self._stacks if pairs else ():
            for some in upload(pairs, self.device).split(max(1, SWAP_BYTES // (2 * stack[:, 0].nbytes))):
                stack.index_copy_(1, some.flip(1).flatten(), stack.index_select(1, some.flatten()))


def kv_elements_per_token(shapes: list[AttentionLayer]) -> int:
    return sum(heads * dim for heads, dim in _kinds(shapes))


def _kinds(shapes: list[AttentionLayer]) -> list[tuple[int, int]]:
    """The heads and the width of each layer's own keys, and of its values."""
    owners = [shape for shape in shapes if shape.kv_source is None]
    return [(shape.kv_heads, dim) for shape in owners for dim in (shape.key_dim, shape.value_dim)]
