"""Attention over a packed row, at the cost of its segments and never of the row's square."""

from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from padless.layout.inputs import Segment
from padless.model.attention import KeyOwners, Options
from padless.model.carry import Carry
from padless.model.copying_attention import Group, attend_in_groups, groups_of
from padless.model.cpu_attention import Block, BlockAttention, blocks_of
from padless.model.varlen_attention import WIDEST_HEAD, VarlenAttention
from padless.model.varlen_calls import Calls, calls_of

VARLEN, CPU_FLASH, PORTABLE = "varlen_attn", "CPU flash attention", "attention by segment"
FLASH_DTYPES = {torch.bfloat16}
MOST_COPIES = 16  # keys that a kernel gathers at a time, in widths of the row. One segment may need more


class SegmentAttention:
    """The `Attender` of one microbatch, on the kernel that was chosen at start-up."""

    def __init__(
        self,
        segments: list[Segment],
        device: torch.device,
        kernel: str,
        carry: Carry | None = None,
        tracks_shared_keys: bool = True,
    ) -> None:
        """Layers that share keys keep them once, but a compiled block hides that two tensors are one."""
        self.carry = carry or Carry()
        self.segments = sorted((s for s in segments if s.own), key=lambda segment: segment.own.start)
        self.device, self.kernel = device, kernel
        self._owners = KeyOwners() if tracks_shared_keys else None
        self._reaches: dict[int | None, Reach] = {}  # by window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if (window := options.window) not in self._reaches:
            past = list(self.carry.past.values())
            self._reaches[window] = Reach(self.segments, key.shape[2], past, window, self.device)
        reach = self._reaches[window]
        owner = self._owners.of(key, options) if self._owners else options.module

        def with_past(name: str, states: Tensor) -> list[Tensor]:
            past = self.carry.read((owner, name), states.requires_grad)
            return [states, *(past[number] for number in reach.stretches)]

        output = self._attend(reach, query, with_past("key", key), with_past("value", value), options)
        if owner is options.module:
            # A stretch is read whole, so a window never reaches more than its end.
            spans = [_last(span, _most_ancestors(window)) for span in self.carry.kept.values()]
            for name, states in (("key", key), ("value", value)):
                output = self.carry.keep(
                    (owner, name), [states[:, :, s.start : s.stop] for s in spans], output
                )
        return output

    def _attend(
        self, reach: "Reach", query: Tensor, keys: list[Tensor], values: list[Tensor], options: Options
    ) -> Tensor:
        options = options._replace(window=reach.window)
        if self.kernel == CPU_FLASH and not options.window:
            return BlockAttention.apply(reach.blocks, options.scale, query, options.sinks, *keys, *values)
        # FlashAttention has no fp32, which is what the self-check runs a model in.
        if self.kernel == VARLEN and query.dtype in FLASH_DTYPES and query.shape[3] <= WIDEST_HEAD:
            return VarlenAttention.apply(reach.calls, options, query, options.sinks, *keys, *values)
        return attend_in_groups(reach.groups, query, keys, values, options)


class Reach:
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
            Segment(segment.own, tuple(placed(*ancestor) for ancestor in ancestors))
            for segment, ancestors in zip(segments, seen)
        ]
        longest = max(len(s.own) + sum(map(len, s.ancestors)) for s in self.segments)
        self.window = window if window and window < longest else None  # one that holds every key is none

    @cached_property
    def blocks(self) -> list[Block]:
        return blocks_of(self.segments, self._ends)

    @cached_property
    def calls(self) -> Calls:
        width = self._ends[0]
        return calls_of(self.segments, width, bool(self.window), MOST_COPIES * width, self._device)

    @cached_property
    def groups(self) -> list[Group]:
        return groups_of(self.segments, MOST_COPIES * self._ends[0], self._device)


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
