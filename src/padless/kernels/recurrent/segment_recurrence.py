"""Which tokens of a packed row a convolution or a scan takes together: indices, made once a pass."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.kernels.prefix_cache import PrefixCache, StateKey
from padless.kernels.recurrent.recurrences import Convolution, Recurrence, RecurrenceInputs, Scan
from padless.layout.inputs import upload
from padless.layout.microbatch import Positions, Segment

START = -1  # the place before a sequence's first token
# A branch this near a known state scans the tokens between again, which costs less than one more state.
RESCANNED = 16
MOST_RUNS = 64  # in one call, which holds a state for each


class ScanRun(NamedTuple):
    """Tokens that a scan takes in order, from the state after the place `origin`."""

    origin: int
    again: list[int]  # places whose outputs another run gives
    span: range

    @property
    def length(self) -> int:
        return len(self.again) + len(self.span)


def parent(segment: Segment) -> int:
    return segment.ancestors[-1][-1] if segment.ancestors else START


def split_into_runs(segments: list[Segment], ends: Iterable[int]) -> list[ScanRun]:
    """Cuts segments where others branch off, and after each of `ends`. A run follows its origin's."""
    ends = set(ends)
    marks = sorted(ends | {parent(segment) for segment in segments})
    nearest: dict[int, tuple[int, list[int]]] = {}  # for a mark without a state: the origin, and the way on
    runs = []
    for segment in segments:
        origin, again = nearest.get(parent(segment), (parent(segment), []))
        start, stop = segment.span.start, segment.span.stop
        for mark in marks[bisect_left(marks, start) : bisect_left(marks, stop)]:
            run = ScanRun(origin, again, range(start, mark + 1))
            if mark in ends or run.length > RESCANNED:
                runs.append(run)
                origin, again, start = mark, [], mark + 1
            else:
                nearest[mark] = origin, [*again, *run.span]
        if start < stop:
            runs.append(ScanRun(origin, again, range(start, stop)))
    return runs


def batch_runs(runs: list[ScanRun], call_cost: int) -> Iterator[list[ScanRun]]:
    """Runs of like length that do not wait for each other, longest first. `call_cost` is in tokens."""
    origins = {run.origin for run in runs}
    depths: dict[int, int] = {}
    levels: dict[int, list[ScanRun]] = {}
    for run in runs:
        depths[run.span[-1]] = depth = depths.get(run.origin, 0) + 1
        # Those that none waits for all go last, where they have the most company.
        levels.setdefault(depth if run.span[-1] in origins else len(runs) + 1, []).append(run)
    for _, level in sorted(levels.items()):
        call: list[ScanRun] = []
        for run in sorted(level, key=lambda run: -run.length):
            # Padding takes memory too, so a run never gets much more than its own length.
            most = run.length + min(call_cost, run.length + RESCANNED)
            if call and (call[0].length > most or len(call) == MOST_RUNS):
                yield call
                call = []
            call.append(run)
        yield call


def padded(calls: list[list[ScanRun]], width: int) -> tuple[Positions, Positions, Positions]:
    """All calls' `[n, T]` end to end: the place that each reads, which are padding, and each place's own."""
    total = sum(len(call) * call[0].length for call in calls)
    sources, real, outputs = np.empty(total, np.int64), np.zeros(total, bool), np.empty(width, np.int64)
    start = 0
    for call in calls:
        for run in call:
            first, stop = start + len(run.again), start + run.length
            sources[start:first], sources[first:stop] = run.again, np.arange(run.span.start, run.span.stop)
            real[start:stop], outputs[run.span.start : run.span.stop] = True, np.arange(first, stop)
            start += call[0].length
            sources[stop:start] = run.span[-1]
    return sources, np.flatnonzero(~real), outputs


def with_histories(
    segments: list[Segment], past: Iterable[range], width: int, reach: int
) -> tuple[Positions, Positions]:
    """The row with its `reach` predecessors before each segment, and where each place is in that.

    It indexes the row, then `reach` zeros, then the last `reach` inputs up to the end of each of `past`.
    """
    ends = [START, *(stretch[-1] for stretch in past)]
    outside = {end: width + number * reach + np.arange(reach) for number, end in enumerate(ends)}
    sources, outputs = np.empty(width + len(segments) * reach, np.int64), np.empty(width, np.int64)
    for number, segment in enumerate(segments):
        own, before = np.arange(segment.span.start, segment.span.stop), parent(segment)
        outputs[own] = own + (number + 1) * reach
        sources[outputs[own]] = own
        sources[outputs[own[0]] - reach : outputs[own[0]]] = (
            outside[before]
            if before in outside
            else sources[outputs[before] + 1 - reach : outputs[before] + 1]
        )
    return sources, outputs


# MERGED: Convolutions and scans over a packed row: a token follows its ancestors, not its neighbour.

# Tokens of padding that cost as much as one more call of a scan.
CALL_COST = {"cpu": 24, "cuda": 1024}
SHORT_RUN = 16  # tokens, which in all of a block take about the memory of what a scan keeps of one state


class SegmentRecurrence:
    """The `Recurrer` of one pass.

    `carry` gives the state after each stretch of its `past`, and takes that after each of its `kept`. Such a
    state is one sequence's, with no batch dimension.
    """

    def __init__(
        self, segments: list[Segment], device: torch.device, carry: PrefixCache | None = None
    ) -> None:
        self.carry, self.device = carry or PrefixCache(), device
        self.segments = sorted((s for s in segments if s.span), key=lambda segment: segment.span.start)
        self.width = self.segments[-1].span.stop
        self.ends = [stretch[-1] for stretch in self.carry.write_spans.values()]
        self._histories: dict[int, list[Tensor]] = {}  # by reach

    def __call__(self, slot: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        past = self.carry.read(slot, trained=any(tensor.requires_grad for tensor in inputs))
        if isinstance(recurrence, Convolution):
            output, kept = self._convolve(recurrence, inputs[0].squeeze(0), past)
        else:
            output, kept = self._scan(recurrence, inputs, past)
        return self.carry.write(slot, kept, output[None])

    def _convolve(
        self, convolution: Convolution, row: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, RecurrenceInputs]:
        """One call. What it makes of the predecessors that stand before each segment is dropped."""
        reach = convolution.reach
        if reach not in self._histories:
            sources, outputs = with_histories(
                self.segments, self.carry.read_spans.values(), self.width, reach
            )
            last = outputs[self.ends, None] + range(1 - reach, 1)
            self._histories[reach] = [
                upload(each, self.device) for each in (sources, outputs, last.flatten())
            ]
        read, own, kept = self._histories[reach]
        joined = torch.cat([row, row.new_zeros(reach, row.shape[1]), *past]).index_select(0, read)
        states = (
            joined.index_select(0, kept).unflatten(0, (len(self.ends), reach)).unbind() if self.ends else ()
        )
        return convolution.over(joined[None]).squeeze(0).index_select(0, own), states

    def _scan(
        self, scan: Scan, inputs: RecurrenceInputs, past: list[Tensor]
    ) -> tuple[Tensor, RecurrenceInputs]:
        read, padding, own = self._scan_places
        # One gather and one split for all calls: the backward of each slice would fill a whole row.
        gathered = [tensor.squeeze(0).index_select(0, read) for tensor in inputs]
        for gate in scan.gates:
            gathered[gate] = gathered[gate].index_fill(0, padding, 0)
        sizes = [len(call) * call[0].length for call in self._calls]
        states = {stretch[-1]: state for stretch, state in zip(self.carry.read_spans.values(), past)}
        states[START] = torch.zeros((), device=self.device).expand(scan.state_shape(inputs))
        outputs = []
        for call, *tokens in zip(self._calls, *(tensor.split(sizes) for tensor in gathered)):
            scanning = partial(_scan_call, scan, call, [states[run.origin] for run in call])
            # Backward would keep several states a run, which for short runs outweigh their tokens.
            if torch.is_grad_enabled() and sum(len(run.span) for run in call) < SHORT_RUN * (len(call) - 1):
                scanning = partial(checkpoint, scanning, use_reentrant=False, preserve_rng_state=False)
            output, after = scanning(*tokens)
            outputs.append(output)
            states |= {run.span[-1]: state for run, state in zip(call, after) if run.span[-1] in self._read}
        return torch.cat(outputs).index_select(0, own), tuple(states[end] for end in self.ends)

    @cached_property
    def _calls(self) -> list[list[ScanRun]]:
        call_cost = CALL_COST["cpu" if self.device.type == "cpu" else "cuda"]
        return list(batch_runs(split_into_runs(self.segments, self.ends), call_cost))

    @cached_property
    def _read(self) -> set[int]:
        """The places whose states are needed."""
        return {run.origin for call in self._calls for run in call} | set(self.ends)

    @cached_property
    def _scan_places(self) -> list[Tensor]:
        return [upload(each, self.device) for each in padded(self._calls, self.width)]


def _scan_call(
    scan: Scan, call: list[ScanRun], states: list[Tensor], *tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """`tokens` and the output are the runs end to end, each padded to the first's length."""
    before = torch.stack(states) if any(run.origin != START for run in call) else None
    output, after = scan(tuple(tensor.unflatten(0, (len(call), -1)) for tensor in tokens), before)
    return output.flatten(0, 1), after
