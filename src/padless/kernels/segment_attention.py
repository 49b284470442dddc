"""Attention over a packed row, in which each token attends only to earlier tokens of its own sequence.

Those include any prefix that it shares with other sequences, or that an earlier microbatch computed. The cost
depends on the sequences' lengths, and not on the square of the packed row's length. This module caches
prefixes' keys and values between microbatches, and applies sliding windows. A GPU flash, CPU flash or SDPA
kernel then computes the result. The one exception to causality is an image under a model such as Gemma 3,
whose tokens all see each other.
"""

from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from padless.kernels.attention import (
    AttentionOptions,
    Bidirectional,
    SharedKVTracker,
    group_segments,
    spans_within,
)
from padless.kernels.cpu.flash_attention import AttentionTile, CpuFlashAttention, plan_tiles
from padless.kernels.prefix_cache import PrefixCache
from padless.kernels.sdpa_attention import SegmentGroup, attend_in_groups
from padless.kernels.varlen_attention import MAX_HEAD_DIM, VarlenAttention, VarlenPlan, plan_varlen_calls
from padless.layout.microbatch import Segment

# The names that a run reports for varlen_attention.py, cpu/flash_attention.py and sdpa_attention.py.
VARLEN, CPU_FLASH, PORTABLE = "varlen_attn", "CPU flash attention", "attention by segment"
FLASH_DTYPES = {torch.bfloat16}
# Limits the memory for copies of shared prefixes: a kernel copies at most this many times the packed row's
# length in keys at once, unless a single sequence needs more.
MAX_KEY_COPIES = 16


class SegmentAttention:
    """Computes every layer's attention for one packed microbatch, with the kernel selected at start-up.

    With `tracks_shared_keys`, layers that reuse another layer's keys and values share one cached copy of
    them. That option must be off for compiled blocks, which hide that two layers receive the same tensor.
    """

    def __init__(
        self,
        segments: list[Segment],
        device: torch.device,
        kernel: str,
        cache: PrefixCache | None = None,
        tracks_shared_keys: bool = True,
        bidirectional: Bidirectional | None = None,
    ) -> None:
        self.cache = cache or PrefixCache()
        self.segments = sorted((s for s in segments if s.span), key=lambda segment: segment.span.start)
        self.device, self.kernel, self.bidirectional = device, kernel, bidirectional
        self._tracker = SharedKVTracker() if tracks_shared_keys else None
        self._visible_keys: dict[int | None, VisibleKeys] = {}  # by window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        window = options.window
        if window not in self._visible_keys:
            cached, images = list(self.cache.read_spans.values()), self._bidirectional_spans(window)
            self._visible_keys[window] = VisibleKeys(
                self.segments, key.shape[2], cached, window, images, self.device
            )
        visible = self._visible_keys[window]
        owner = self._tracker.find_owner(key, options) if self._tracker else options.module

        def append_cached(name: str, states: Tensor) -> list[Tensor]:
            cached = self.cache.read((owner, name), states.requires_grad)
            return [states, *(cached[index] for index in visible.cached_indices)]

        keys, values = append_cached("key", key), append_cached("value", value)
        output = self._attend(visible, query, keys, values, options)
        if owner is options.module:
            # Only later tokens read a cached span, so under a sliding window only its last tokens are cached.
            spans = [_tail(span, _max_lookback(window)) for span in self.cache.write_spans.values()]
            for name, states in (("key", key), ("value", value)):
                tensors = [states[:, :, span.start : span.stop] for span in spans]
                output = self.cache.write((owner, name), tensors, output)
        return output

    def _bidirectional_spans(self, window: int | None) -> list[range]:
        """Return the spans that a layer with this window attends to both ways. Each is in one segment."""
        if not self.bidirectional or (self.bidirectional.layers == "windowed" and not window):
            return []
        spans = (span for s in self.segments for span in spans_within(self.bidirectional.spans, s.span))
        return [span for span in spans if len(span) > 1]

    def _attend(
        self,
        visible: "VisibleKeys",
        query: Tensor,
        keys: list[Tensor],
        values: list[Tensor],
        options: AttentionOptions,
    ) -> Tensor:
        options = options._replace(window=visible.window)
        if self.kernel == CPU_FLASH and not options.window:
            return CpuFlashAttention.apply(visible.tiles, options.scale, query, options.sinks, *keys, *values)
        # FlashAttention does not support fp32, which the start-up check uses. That falls through to SDPA.
        if self.kernel == VARLEN and query.dtype in FLASH_DTYPES and query.shape[3] <= MAX_HEAD_DIM:
            return VarlenAttention.apply(visible.varlen_plan, options, query, options.sinks, *keys, *values)
        return attend_in_groups(visible.groups, query, keys, values, options)


class VisibleKeys:
    """Records which attention keys each sequence of a packed row (sequences end to end) may attend to.

    That depends on the sliding `window`, so all layers with the same window share one instance, and the index
    tensors that it builds for the attention kernels. Keys 0 to `width - 1` belong to the packed row's tokens.
    Higher numbers are keys of prefixes that earlier microbatches computed (`cached_spans`). `cached_indices`
    lists which of those prefixes the window reaches. In the spans `images`, attention goes both ways.
    """

    def __init__(
        self,
        segments: list[Segment],
        width: int,
        cached_spans: list[range],
        window: int | None,
        images: list[range],
        device: torch.device,
    ) -> None:
        lookback, self._images, self._device = _max_lookback(window), images, device
        trimmed = [_trim_ancestors(segment.ancestors, lookback) for segment in segments]
        needed = {span for ancestors in trimmed for span, _ in ancestors}
        self.cached_indices = [index for index, span in enumerate(cached_spans) if span in needed]
        spans = [cached_spans[index] for index in self.cached_indices]
        # The cumulative lengths of the key tensors: first the packed row's, and then each cached prefix
        # span's.
        self._ends = list(accumulate([width, *(len(_tail(span, lookback)) for span in spans)]))
        cached_ends = dict(zip(spans, self._ends[1:]))

        def key_positions(span: range, count: int) -> range:
            end = span.stop if span.start < width else cached_ends[span]
            return range(end - count, end)

        self.segments = [
            Segment(segment.span, tuple(key_positions(*ancestor) for ancestor in ancestors))
            for segment, ancestors in zip(segments, trimmed)
        ]
        longest = max(segment.num_keys for segment in self.segments)
        self.window = window if window and window < longest else None  # None if it hides no key

    @cached_property
    def tiles(self) -> list[AttentionTile]:
        return plan_tiles(self.segments, self._ends, self._images)

    @cached_property
    def varlen_plan(self) -> VarlenPlan:
        width = self._ends[0]
        return plan_varlen_calls(
            self.segments, width, bool(self.window), MAX_KEY_COPIES * width, self._device, self._images
        )

    @cached_property
    def groups(self) -> list[SegmentGroup]:
        groups = group_segments(self.segments, MAX_KEY_COPIES * self._ends[0])
        return [SegmentGroup(segments, self._images, self._device) for segments in groups]


def _max_lookback(window: int | None) -> int:
    """Return how many earlier tokens a query can see through a sliding window."""
    return window - 1 if window else 2**62


def _tail(span: range, count: int) -> range:
    return span[max(0, len(span) - count) :]


def _trim_ancestors(ancestors: tuple[range, ...], lookback: int) -> list[tuple[range, int]]:
    """Keep only the last `lookback` tokens of a prefix, which is given as spans (`ancestors`).

    Returns `(span, n)` for each span that is at least partly kept, where the span's last n tokens are kept.
    """
    trimmed = []
    for span in reversed(ancestors):
        if count := min(len(span), lookback):
            trimmed.append((span, count))
            lookback -= count
    return trimmed[::-1]
