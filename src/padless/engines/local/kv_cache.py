"""The paged KV cache of the local engine. `block_manager.py` tracks which tokens each block holds."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from padless.kernels.attention import AttentionLayer
from padless.layout.inputs import upload

FLASH_PAGE = 256  # the smallest page that FlashAttention 2 takes with a block table, in tokens
SWAP_BYTES = 2**26  # the most that `swap` moves at a time


class LayerKVCache(NamedTuple):
    """One attention layer's part of the KV cache."""

    keys: Tensor  # [blocks, kv heads, block size, dim]
    values: Tensor
    key_vectors: Tensor  # [slots * kv heads, dim]: a view of `keys`, in memory order
    value_vectors: Tensor
    is_shared: bool = False  # whether an earlier layer owns and writes these keys and values


class SlotMapping:
    """The KV-cache slots of some tokens. A slot is `block index * block size + offset in the block`."""

    def __init__(self, slots: Tensor) -> None:  # [tokens]
        self._slots = slots
        self._vectors: dict[tuple[int, ...], Tensor] = {}  # by the layout of a layer's keys

    def write(self, layer: LayerKVCache, key: Tensor, value: Tensor) -> None:
        """Store the tokens' keys and values, `[1, kv heads, tokens, dim]` each, in a layer's cache."""
        if layer.is_shared:
            return
        vectors = self._vector_indices(layer.keys)
        layer.key_vectors.index_copy_(0, vectors, key.transpose(1, 2).flatten(0, 2))
        layer.value_vectors.index_copy_(0, vectors, value.transpose(1, 2).flatten(0, 2))

    def read(self, layer: LayerKVCache) -> list[Tensor]:
        """Return the tokens' keys and values, `[1, kv heads, tokens, dim]` each, from a layer's cache."""
        vectors, heads = self._vector_indices(layer.keys), layer.keys.shape[1]
        return [
            flat.index_select(0, vectors).view(1, -1, heads, flat.shape[1]).transpose(1, 2)
            for flat in (layer.key_vectors, layer.value_vectors)
        ]

    def _vector_indices(self, states: Tensor) -> Tensor:
        """Return `[tokens * kv heads]`: the tokens' rows in `key_vectors` and `value_vectors`."""
        _, heads, block_size, dim = states.shape
        block_stride, head_stride, offset_stride, _ = (stride // dim for stride in states.stride())
        if (layout := (heads, head_stride)) not in self._vectors:
            firsts = self._slots // block_size * block_stride + self._slots % block_size * offset_stride
            head_offsets = torch.arange(heads, device=firsts.device) * head_stride
            self._vectors[layout] = (firsts[:, None] + head_offsets).flatten()
        return self._vectors[layout]


class KVCache:
    """The keys and values of all attention layers, in blocks of `block_size` tokens.

    Memory is not touched until a block is cleared, so on a CPU an unused block costs nothing.
    """

    def __init__(
        self, specs: list[AttentionLayer], num_blocks: int, block_size: int, like: Tensor, flash: list[bool]
    ) -> None:
        """Allocate the cache with the device and dtype of `like`.

        `flash` says which layers FlashAttention reads. In those, a token's heads are adjacent in memory.
        """
        self.device = like.device
        if any(flash):  # spare blocks, so that a whole page follows every slot that is used
            num_blocks += -(-FLASH_PAGE // block_size)
        kv_shapes = _kv_shapes(specs)
        # Layers of the same shape share one tensor, [layers, blocks, ...], so that a single call moves a
        # block in all of them.
        stacks = {
            (heads, dim): like.new_empty(count, num_blocks, heads * block_size, dim)
            for (heads, dim), count in Counter(kv_shapes).items()
        }
        unused = {kv_shape: iter(stack.unbind()) for kv_shape, stack in stacks.items()}

        def by_head(states: Tensor, heads_last: bool) -> Tensor:
            if heads_last:
                return states.unflatten(1, (block_size, -1)).transpose(1, 2)
            return states.unflatten(1, (-1, block_size))

        self.layers: list[LayerKVCache] = []
        for spec, heads_last in zip(specs, flash, strict=True):
            if spec.kv_source is None:
                keys, values = (next(unused[kv_shape]) for kv_shape in _kv_shapes([spec]))
                by_heads = by_head(keys, heads_last), by_head(values, heads_last)
                layer = LayerKVCache(*by_heads, keys.flatten(0, 1), values.flatten(0, 1))
            else:
                layer = self.layers[spec.kv_source]._replace(is_shared=True)
            self.layers.append(layer)
        self._stacks = list(stacks.values())
        self.nbytes = sum(stack.nbytes for stack in self._stacks)

    def clear(self, start: int, stop: int) -> None:
        """Zero the blocks from `start` to `stop` before their first use.

        Attention gives unfilled slots a weight of zero, but a leftover NaN in one would still spread.
        """
        if stop <= start:
            return
        for stack in self._stacks:
            stack[:, start:stop] = 0

    def swap(self, pairs: list[tuple[int, int]]) -> None:
        """Swap the contents of each pair of blocks. No block may be in two pairs."""
        if not pairs:
            return
        for stack in self._stacks:
            for chunk in upload(pairs, self.device).split(max(1, SWAP_BYTES // (2 * stack[:, 0].nbytes))):
                stack.index_copy_(1, chunk.flip(1).flatten(), stack.index_select(1, chunk.flatten()))


def kv_elements_per_token(specs: list[AttentionLayer]) -> int:
    """Return the number of KV-cache elements that one token needs, over all layers."""
    return sum(heads * dim for heads, dim in _kv_shapes(specs))


def _kv_shapes(specs: list[AttentionLayer]) -> list[tuple[int, int]]:
    """Return the head count and head size of the keys, and of the values, of each layer that stores any."""
    owners = [spec for spec in specs if spec.kv_source is None]
    return [(spec.kv_heads, dim) for spec in owners for dim in (spec.key_dim, spec.value_dim)]
