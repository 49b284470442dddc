"""Attention over a packed row, at the cost of its segments and never of the row's square."""

from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from padless.kernels.attention import AttentionOptions, SharedKVTracker
from padless.kernels.cpu.flash_attention import AttentionTile, CpuFlashAttention, plan_tiles
from padless.kernels.prefix_cache import PrefixCache
from padless.kernels.sdpa_attention import SegmentGroup, attend_in_groups, group_segments
from padless.kernels.varlen_attention import MAX_HEAD_DIM, VarlenAttention
from padless.kernels.varlen_plan import VarlenPlan, plan_varlen_calls
from padless.layout.microbatch import Segment

VARLEN, CPU_FLASH, PORTABLE = "varlen_attn", "CPU flash attention", "attention by segment"
FLASH_DTYPES = {torch.bfloat16}
MAX_KEY_COPIES = 16  # keys that a kernel gathers at a time, in widths of the row. One segment may need more


class SegmentAttention:
    """The `Attender` of one microbatch, on the kernel that was chosen at start-up."""

    def __init__(
        self,
        segments: list[Segment],
        device: torch.device,
        kernel: str,
        carry: PrefixCache | None = None,
        tracks_shared_keys: bool = True,
    ) -> None:
        """Layers that share keys keep them once, but a compiled block hides that two tensors are one."""
        self.carry = carry or PrefixCache()
        self.segments = sorted((s for s in segments if s.span), key=lambda segment: segment.span.start)
        self.device, self.kernel = device, kernel
        self._owners = SharedKVTracker() if tracks_shared_keys else None
        self._reaches: dict[int | None, VisibleKeys] = {}  # by window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if (window := options.window) not in self._reaches:
            past = list(self.carry.read_spans.values())
            self._reaches[window] = VisibleKeys(self.segments, key.shape[2], past, window, self.device)
        reach = self._reaches[window]
        owner = self._owners.of(key, options) if self._owners else options.module

        def with_past(name: str, states: Tensor) -> list[Tensor]:
            past = self.carry.read((owner, name), states.requires_grad)
            return [states, *(past[number] for number in reach.stretches)]

        output = self._attend(reach, query, with_past("key", key), with_past("value", value), options)
        if owner is options.module:
            # A stretch is read whole, so a window never reaches more than its end.
            spans = [_last(span, _most_ancestors(window)) for span in self.carry.write_spans.values()]
            for name, states in (("key", key), ("value", value)):
                output = self.carry.write(
                    (owner, name), [states[:, :, s.start : s.stop] for s in spans], output
                )
        return output

    def _attend(
        self,
        reach: "VisibleKeys",
        query: Tensor,
        keys: list[Tensor],
        values: list[Tensor],
        options: AttentionOptions,
    ) -> Tensor:
        options = options._replace(window=reach.window)
        if self.kernel == CPU_FLASH and not options.window:
            return CpuFlashAttention.apply(reach.blocks, options.scale, query, options.sinks, *keys, *values)
        # FlashAttention has no fp32, which is what the self-check runs a model in.
        if self.kernel == VARLEN and query.dtype in FLASH_DTYPES and query.shape[3] <= MAX_HEAD_DIM:
            return VarlenAttention.apply(reach.calls, options, query, options.sinks, *keys, *values)
        return attend_in_groups(reach.groups, query, keys, values, options)


class VisibleKeys:
    """The keys that a window lets the segments see.

    Places count along the row's keys, and then along what is kept of each of `stretches`.
    """

    def __init__(
        self, segments: list[Segment], width: int, past: list[range], window: int | None, device: torch.device
    ) -> None:
        most, self._device = _most_ancestors(window), device
        seen = [_nearest(segment.ancestors, most) for segment in segments]
        wanted = {span for ancestors in seen for span, _ in ancestors}
        self.stretches = [number for number, span in enumerate(past) if span in wanted]
        spans = [past[number] for number in self.stretches]
        self._ends = list(accumulate([width, *(len(_last(span, most)) for span in spans)]))
        end_of = dict(zip(spans, self._ends[1:]))

        def placed(span: range, count: int) -> range:
            end = span.stop if span.start < width else end_of[span]
            return range(end - count, end)

        self.segments = [
            Segment(segment.span, tuple(placed(*ancestor) for ancestor in ancestors))
            for segment, ancestors in zip(segments, seen)
        ]
        longest = max(len(s.span) + sum(map(len, s.ancestors)) for s in self.segments)
        self.window = window if window and window < longest else None  # one that holds every key is none

    @cached_property
    def blocks(self) -> list[AttentionTile]:
        return plan_tiles(self.segments, self._ends)

    @cached_property
    def calls(self) -> VarlenPlan:
        width = self._ends[0]
        return plan_varlen_calls(
            self.segments, width, bool(self.window), MAX_KEY_COPIES * width, self._device
        )

    @cached_property
    def groups(self) -> list[SegmentGroup]:
        return group_segments(self.segments, MAX_KEY_COPIES * self._ends[0], self._device)


def _most_ancestors(window: int | None) -> int:
    return window - 1 if window else 2**62


def _last(span: range, count: int) -> range:
    return span[max(0, len(span) - count) :]


def _nearest(ancestors: tuple[range, ...], room: int) -> list[tuple[range, int]]:
    """The ancestors that hold the last `room` keys, and how many of those each holds."""
    nearest = []
    for span in reversed(ancestors):
        if count := min(len(span), room):
            nearest.append((span, count))
            room -= count
    return nearest[::-1]
