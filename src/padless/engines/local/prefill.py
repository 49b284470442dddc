"""Attention of prompts' new tokens, over themselves and over what is cached of their starts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.engines.local.attention_metadata import IntArray
from padless.engines.local.block_manager import BlockTable, KVCacheBlock
from padless.engines.local.kv_cache import LayerKVCache, SlotMapping
from padless.kernels.attention import AttentionOptions
from padless.kernels.segment_attention import SegmentAttention
from padless.layout.inputs import upload
from padless.layout.microbatch import Segment

PASS_TOKENS = 8192
CPU_PASS_TOKENS = 1024  # more would be no faster there, and take more memory
PASS_KEYS = 16 * PASS_TOKENS  # some kernels copy a cached start for each prompt that has it


class PrefillChunk(NamedTuple):
    """Tokens of a path that are to be computed. With none, it only copies a recurrent state."""

    path: BlockTable
    start: int
    tokens: list[int]
    source: int | None = None  # the slot of the state before them. None at a sequence's start
    targets: tuple[int, ...] = ()  # the slots for the state after them. The first is the row's own

    def pieces(self, most: int) -> Iterator["PrefillChunk"]:
        """The state waits in the row's slot between them."""
        path, start, tokens, source, targets = self
        for first in range(0, max(1, len(tokens)), most):
            last = first + most >= len(tokens)
            yield PrefillChunk(
                path, start + first, tokens[first : first + most], source, targets if last else targets[:1]
            )
            source = targets[0] if targets else None


def split_into_passes(prefills: list[PrefillChunk], device: torch.device) -> Iterator[list[PrefillChunk]]:
    """In their order, because one may start with tokens of an earlier one."""
    together: list[PrefillChunk] = []
    tokens = keys = 0
    most = min(PASS_TOKENS, CPU_PASS_TOKENS) if device.type == "cpu" else PASS_TOKENS
    for prefill in (piece for whole in prefills for piece in whole.pieces(most)):
        new = len(prefill.tokens)
        if tokens and new and (tokens + new > most or keys + prefill.start + new > PASS_KEYS):
            yield together
            together, tokens, keys = [], 0, 0
        together.append(prefill)
        tokens, keys = tokens + new, keys + (new and prefill.start + new)
    if together:
        yield together


class PrefillAttention:
    """The trainer's attention, on a packed row of the new tokens with one copy of the cached ones after it.

    Write the new keys and values to `slots` first.
    """

    def __init__(
        self, prefills: list[PrefillChunk], page_size: int, device: torch.device, kernel: str
    ) -> None:
        prefills = [prefill for prefill in prefills if prefill.tokens]
        new = np.concatenate([_new_tokens(prefill, page_size) for prefill in prefills], axis=1)
        self.tokens, self.positions, slots = upload(new, device)
        self.slots = SlotMapping(slots)

        cached: dict[KVCacheBlock, int] = {}  # how many tokens of each
        for path, start, *_ in prefills:
            for page, count in path.spans(start):
                cached[page] = max(count, cached.get(page, 0))
        self._cached = (
            SlotMapping(upload(_slots(list(cached.items()), page_size), device)) if cached else None
        )

        place_of = dict(zip(cached, np.cumsum([new.shape[1], *cached.values()]).tolist()))
        segments, own = [], range(0)
        for path, start, tokens, *_ in prefills:
            ancestors: list[range] = []
            for page, count in path.spans(start):
                adjoins = ancestors and ancestors[-1].stop == place_of[page]
                ancestors.append(
                    range(ancestors.pop().start if adjoins else place_of[page], place_of[page] + count)
                )
            own = range(own.stop, own.stop + len(tokens))
            segments.append(Segment(own, tuple(ancestors)))
        self._attend = SegmentAttention(segments, device, kernel)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerKVCache, options: AttentionOptions
    ) -> Tensor:
        if self._cached:
            key, value = (torch.cat(both, dim=2) for both in zip((key, value), self._cached.read(layer)))
        return self._attend(query, key, value, options)


def _new_tokens(prefill: PrefillChunk, page_size: int) -> IntArray:  # [3, tokens]: ids, positions and slots
    path, start, tokens, *_ = prefill
    end = start + len(tokens)
    return np.stack(
        [np.array(tokens), np.arange(start, end), _slots(list(path.spans(end)), page_size)[start:]]
    )


def _slots(spans: list[tuple[KVCacheBlock, int]], page_size: int) -> IntArray:
    return np.concatenate([page.index * page_size + np.arange(count) for page, count in spans])
