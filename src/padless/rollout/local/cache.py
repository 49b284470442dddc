"""The keys and values, in pages. `pages.py` knows whose they are."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from padless.model.attention import AttentionLayer

SWAP_BYTES = 2**26  # moved at a time


class Slots(NamedTuple):
    """Where tokens lie, `[tokens]` each."""

    pages: Tensor
    offsets: Tensor


class Layer(NamedTuple):
    keys: Tensor  # [pages, heads, page size, dim]
    values: Tensor

    def write(self, slots: Slots, key: Tensor, value: Tensor) -> None:  # [1, heads, tokens, dim] each
        self.keys[slots.pages, :, slots.offsets] = key[0].transpose(0, 1)
        self.values[slots.pages, :, slots.offsets] = value[0].transpose(0, 1)

    def read(self, slots: Slots) -> list[Tensor]:  # [1, heads, tokens, dim] each
        return [states[slots.pages, :, slots.offsets].transpose(0, 1)[None] for states in self]


class Cache:
    """Its memory is not touched until a page is cleared, so on a CPU an unused page costs nothing."""

    def __init__(
        self, shapes: list[AttentionLayer], pages: int, page_size: int, like: Tensor, heads_last: bool
    ) -> None:
        """With `heads_last` a token's heads are adjacent in memory, as FlashAttention reads them."""
        self.device = like.device
        kinds = [(shape.heads, dim) for shape in shapes for dim in (shape.key_dim, shape.value_dim)]
        # Layers of one shape are one tensor, [layers, pages, ...], so that a page moves in a few calls.
        stacks = {
            (heads, dim): like.new_empty(count, pages, page_size, heads, dim).transpose(2, 3)
            if heads_last
            else like.new_empty(count, pages, heads, page_size, dim)
            for (heads, dim), count in Counter(kinds).items()
        }
        unused = {kind: iter(stack.unbind()) for kind, stack in stacks.items()}
        states = [next(unused[kind]) for kind in kinds]
        self.layers = [Layer(*pair) for pair in zip(states[::2], states[1::2])]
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
                stack[:, some.flip(1).flatten()] = stack.index_select(1, some.flatten())


def upload(numbers: ArrayLike, device: torch.device) -> Tensor:
    """The host does not wait for the device."""
    return torch.from_numpy(np.asarray(numbers, dtype=np.int64)).to(device, non_blocking=True)
