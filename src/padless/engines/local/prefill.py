"""Prefill: computes the new tokens of prompts, which attend to themselves and to their cached prefixes."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.engines.local.attention_metadata import IntArray
from padless.engines.local.block_manager import BlockTable, KVCacheBlock
from padless.engines.local.kv_cache import LayerKVCache, SlotMapping
from padless.images.identity import image_runs, is_inside_image
from padless.kernels.attention import AttentionOptions, Bidirectional
from padless.kernels.segment_attention import SegmentAttention
from padless.layout.inputs import upload
from padless.layout.microbatch import Segment

PASS_TOKENS = 8192  # new tokens in one forward pass
CPU_PASS_TOKENS = 1024  # more would be no faster there, and take more memory
PASS_KEYS = 16 * PASS_TOKENS  # some kernels copy a cached prefix for each prompt that has it


class PrefillChunk(NamedTuple):
    """Consecutive tokens of one sequence to prefill.

    In a model with recurrent layers, a chunk may have no tokens. It then only copies those layers' cached
    state to its request.
    """

    block_table: BlockTable
    start: int  # the position of the first token
    tokens: list[int]
    source: int | None = None  # the slot of the recurrent state before the tokens; None at position 0
    targets: tuple[int, ...] = ()  # the slots for the state after the tokens; the first is the row's

    def split(self, max_tokens: int, whole_images: bool = False) -> Iterator["PrefillChunk"]:
        """Split this chunk into chunks of at most `max_tokens`, or longer to keep `whole_images`.

        In a model with recurrent layers, each chunk saves those layers' state for the next one to start from.
        """
        block_table, start, tokens, source, targets = self
        stop = 0
        while stop < max(1, len(tokens)):
            first, stop = stop, stop + max_tokens
            while whole_images and is_inside_image(tokens, stop):
                stop += 1
            slots = targets if stop >= len(tokens) else targets[:1]
            yield PrefillChunk(block_table, start + first, tokens[first:stop], source, slots)
            source = targets[0] if targets else None


def split_into_passes(
    chunks: list[PrefillChunk], device: torch.device, whole_images: bool = False
) -> Iterator[list[PrefillChunk]]:
    """Group chunks of prompts into forward passes of a limited number of tokens.

    The order is kept, since a chunk may attend to the keys and values of an earlier one. With
    `whole_images`, no chunk ends inside an image.
    """
    current: list[PrefillChunk] = []
    tokens = keys = 0
    max_tokens = min(PASS_TOKENS, CPU_PASS_TOKENS) if device.type == "cpu" else PASS_TOKENS
    for chunk in (piece for unsplit in chunks for piece in unsplit.split(max_tokens, whole_images)):
        new = len(chunk.tokens)
        if tokens and new and (tokens + new > max_tokens or keys + chunk.start + new > PASS_KEYS):
            yield current
            current, tokens, keys = [], 0, 0
        current.append(chunk)
        if new:
            tokens, keys = tokens + new, keys + chunk.start + new
    if current:
        yield current


class PrefillAttention:
    """Attention for one prefill forward pass. Build it once, and call it for every layer.

    It uses the same attention kernel as training does. The keys are the new tokens of all prompts, end to
    end, followed by one copy of each cached prefix. Before calling it, store the layer's new keys and values
    in the KV cache with `slot_mapping.write`. `bidirectional` names the layers in which an image's tokens
    attend to each other both ways.
    """

    def __init__(
        self,
        chunks: list[PrefillChunk],
        block_size: int,
        device: torch.device,
        kernel: str,
        bidirectional: Literal["all", "windowed"] | None = None,
    ) -> None:
        chunks = [chunk for chunk in chunks if chunk.tokens]
        new = np.concatenate([_new_tokens(chunk, block_size) for chunk in chunks], axis=1)
        self.tokens, self.positions, slots = upload(new, device)
        self.slot_mapping = SlotMapping(slots)

        cached: dict[KVCacheBlock, int] = {}  # tokens that are read from each block
        for block_table, start, *_ in chunks:
            for block, count in block_table.spans(start):
                cached[block] = max(count, cached.get(block, 0))
        self._cached = SlotMapping(upload(_slots(cached.items(), block_size), device)) if cached else None

        offsets = dict(zip(cached, np.cumsum([new.shape[1], *cached.values()]).tolist()))
        segments, span = [], range(0)
        for block_table, start, tokens, *_ in chunks:
            ancestors: list[range] = []
            for block, count in block_table.spans(start):
                first = offsets[block]
                if ancestors and ancestors[-1].stop == first:
                    ancestors[-1] = range(ancestors[-1].start, first + count)
                else:
                    ancestors.append(range(first, first + count))
            span = range(span.stop, span.stop + len(tokens))
            segments.append(Segment(span, tuple(ancestors)))
        images = Bidirectional(bidirectional, image_runs(new[0])) if bidirectional else None
        self._attend = SegmentAttention(segments, device, kernel, bidirectional=images)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerKVCache, options: AttentionOptions
    ) -> Tensor:
        if self._cached:
            key, value = (torch.cat(both, dim=2) for both in zip((key, value), self._cached.read(layer)))
        return self._attend(query, key, value, options)


def _new_tokens(chunk: PrefillChunk, block_size: int) -> IntArray:  # [3, tokens]: ids, positions and slots
    block_table, start, tokens, *_ = chunk
    end = start + len(tokens)
    slots = _slots(block_table.spans(end), block_size)[start:]
    return np.stack([np.array(tokens), np.arange(start, end), slots])


def _slots(spans: Iterable[tuple[KVCacheBlock, int]], block_size: int) -> IntArray:
    """Return the KV-cache index of each token in `spans`, which are (block, number of its tokens) pairs."""
    return np.concatenate([block.index * block_size + np.arange(count) for block, count in spans])
