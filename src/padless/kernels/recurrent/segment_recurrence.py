"""Convolutions and scans over a packed row, in which a token follows its ancestors and not its neighbour.

A convolution runs once, on a copy of the row that has each segment's predecessors in front of the segment.
For a scan, segments are cut into runs at the trie's branching points, and runs that do not depend on each
other are padded and batched into one call.
"""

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
from padless.parallel.device import value_for_device

START = -1  # the position before a sequence's first token, where the state is zero
# A branch this near to a known state scans the tokens in between again, which costs less than another state.
MAX_RESCAN = 16
MAX_RUNS = 64  # the most runs in one call of a scan, since the call holds a state for each
CALL_COST = {"cpu": 24, "cuda": 1024}  # the tokens of padding that cost as much as one more call of a scan
SHORT_RUN = 16  # tokens whose activations in a block take about as much memory as a scan saves for one run


class ScanRun(NamedTuple):
    """Tokens of a packed row that a scan takes in order, starting from the state after position `origin`."""

    origin: int
    rescanned: list[int]  # positions that are scanned first only for the state. Another run has their outputs
    span: range

    @property
    def length(self) -> int:
        return len(self.rescanned) + len(self.span)


class SegmentRecurrence:
    """The `RecurrenceFn` of one packed microbatch.

    It reads the state after each of the cache's `read_spans`, and writes the state after each of its
    `write_spans`. A cached state belongs to one sequence, and has no batch dimension.
    """

    def __init__(
        self, segments: list[Segment], device: torch.device, cache: PrefixCache | None = None
    ) -> None:
        self.cache, self.device = cache or PrefixCache(), device
        self.segments = sorted((s for s in segments if s.span), key=lambda segment: segment.span.start)
        self.width = self.segments[-1].span.stop
        self.write_positions = [span[-1] for span in self.cache.write_spans.values()]
        self._convolution_indices: dict[int, list[Tensor]] = {}  # by the convolution's history

    def __call__(self, key: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        cached = self.cache.read(key, any(tensor.requires_grad for tensor in inputs))
        if isinstance(recurrence, Convolution):
            output, states = self._convolve(recurrence, inputs[0].squeeze(0), cached)
        else:
            output, states = self._scan(recurrence, inputs, cached)
        return self.cache.write(key, states, output[None])

    def _convolve(
        self, convolution: Convolution, row: Tensor, cached: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the convolution's output for a `[tokens, channels]` row, and the states to cache."""
        history = convolution.history
        if history not in self._convolution_indices:
            read_spans = self.cache.read_spans.values()
            sources, outputs = _build_convolution_indices(self.segments, read_spans, self.width, history)
            last_inputs = outputs[self.write_positions, None] + range(1 - history, 1)
            self._convolution_indices[history] = [
                upload(indices, self.device) for indices in (sources, outputs, last_inputs.flatten())
            ]
        input_index, output_index, state_index = self._convolution_indices[history]
        zeros = row.new_zeros(history, row.shape[1])
        expanded = torch.cat([row, zeros, *cached]).index_select(0, input_index)
        states: tuple[Tensor, ...] = ()
        if self.write_positions:
            shape = len(self.write_positions), history
            states = expanded.index_select(0, state_index).unflatten(0, shape).unbind()
        return convolution.convolve(expanded[None]).squeeze(0).index_select(0, output_index), states

    def _scan(
        self, scan: Scan, inputs: RecurrenceInputs, cached: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the scan's output for the row, and the states to cache."""
        input_index, padding_index, output_index = self._scan_indices
        # One gather and one split serve all calls. The backward of a slice for each would fill an entire row.
        gathered = [tensor.squeeze(0).index_select(0, input_index) for tensor in inputs]
        for gate in scan.gates:
            gathered[gate] = gathered[gate].index_fill(0, padding_index, 0)
        sizes = [len(runs) * runs[0].length for runs in self._calls]
        # By position, the state after that token.
        states = {span[-1]: state for span, state in zip(self.cache.read_spans.values(), cached)}
        states[START] = torch.zeros((), device=self.device).expand(scan.state_shape(inputs))
        outputs = []
        for runs, *tokens in zip(self._calls, *(tensor.split(sizes) for tensor in gathered)):
            call = partial(_scan_runs, scan, runs, [states[run.origin] for run in runs])
            # A scan saves several states of each run for backward, which outweigh a short run's tokens.
            if torch.is_grad_enabled() and sum(len(run.span) for run in runs) < SHORT_RUN * (len(runs) - 1):
                call = partial(checkpoint, call, use_reentrant=False, preserve_rng_state=False)
            output, final_states = call(*tokens)
            outputs.append(output)
            for run, state in zip(runs, final_states):
                if run.span[-1] in self._state_positions:
                    states[run.span[-1]] = state
        output = torch.cat(outputs).index_select(0, output_index)
        return output, tuple(states[position] for position in self.write_positions)

    @cached_property
    def _calls(self) -> list[list[ScanRun]]:
        runs = split_into_runs(self.segments, self.write_positions)
        return list(batch_runs(runs, value_for_device(CALL_COST, self.device)))

    @cached_property
    def _state_positions(self) -> set[int]:
        """The positions whose states a later run or the prefix cache needs."""
        return {run.origin for runs in self._calls for run in runs} | set(self.write_positions)

    @cached_property
    def _scan_indices(self) -> list[Tensor]:
        return [upload(indices, self.device) for indices in _build_scan_indices(self._calls, self.width)]


def _scan_runs(
    scan: Scan, runs: list[ScanRun], states: list[Tensor], *tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Scan a batch of runs. `tokens` and the output have them end to end, padded to the first's length."""
    initial = torch.stack(states) if any(run.origin != START for run in runs) else None
    output, final = scan(tuple(tensor.unflatten(0, (len(runs), -1)) for tensor in tokens), initial)
    return output.flatten(0, 1), final


def _parent_position(segment: Segment) -> int:
    """Return the position of the token that precedes the segment in its sequence."""
    return segment.ancestors[-1][-1] if segment.ancestors else START


def split_into_runs(segments: list[Segment], ends: Iterable[int]) -> list[ScanRun]:
    """Cut the segments into runs, where other segments branch off and after each position in `ends`.

    Every run comes after the one that computes the state at its origin.
    """
    ends = set(ends)
    cuts = sorted(ends | {_parent_position(segment) for segment in segments})
    # For a branching point that gets no state of its own: the nearest state, and the positions from there.
    detours: dict[int, tuple[int, list[int]]] = {}
    runs = []
    for segment in segments:
        parent = _parent_position(segment)
        origin, rescanned = detours.get(parent, (parent, []))
        start, stop = segment.span.start, segment.span.stop
        for cut in cuts[bisect_left(cuts, start) : bisect_left(cuts, stop)]:
            run = ScanRun(origin, rescanned, range(start, cut + 1))
            if cut in ends or run.length > MAX_RESCAN:
                runs.append(run)
                origin, rescanned, start = cut, [], cut + 1
            else:
                detours[cut] = origin, [*rescanned, *run.span]
        if start < stop:
            runs.append(ScanRun(origin, rescanned, range(start, stop)))
    return runs


def batch_runs(runs: list[ScanRun], call_cost: int) -> Iterator[list[ScanRun]]:
    """Yield the runs of each call of a scan: independent runs of similar length, with the longest first.

    `call_cost` is the cost of one more call, in tokens of padding.
    """
    origins = {run.origin for run in runs}
    depths: dict[int, int] = {}
    levels: dict[int, list[ScanRun]] = {}
    for run in runs:
        depths[run.span[-1]] = depth = depths.get(run.origin, 0) + 1
        # Runs that no other run continues all go into the last level, where they batch best.
        levels.setdefault(depth if run.span[-1] in origins else len(runs) + 1, []).append(run)
    for _, level in sorted(levels.items()):
        call: list[ScanRun] = []
        for run in sorted(level, key=lambda run: -run.length):
            # Padding takes memory too, so a run is never padded to much more than twice its length.
            max_length = run.length + min(call_cost, run.length + MAX_RESCAN)
            if call and (call[0].length > max_length or len(call) == MAX_RUNS):
                yield call
                call = []
            call.append(run)
        yield call


def _build_scan_indices(calls: list[list[ScanRun]], width: int) -> tuple[Positions, Positions, Positions]:
    """Return the indices between a row of `width` tokens and all calls' padded `[n, T]` inputs, end to end.

    They are the row position of each input, the inputs that are padding, and the input of each row position.
    """
    total = sum(len(runs) * runs[0].length for runs in calls)
    sources, is_real, outputs = np.empty(total, np.int64), np.zeros(total, bool), np.empty(width, np.int64)
    start = 0
    for runs in calls:
        for run in runs:
            first, stop = start + len(run.rescanned), start + run.length
            sources[start:first] = run.rescanned
            sources[first:stop] = np.arange(run.span.start, run.span.stop)
            is_real[start:stop] = True
            outputs[run.span.start : run.span.stop] = np.arange(first, stop)
            start += runs[0].length
            sources[stop:start] = run.span[-1]
    return sources, np.flatnonzero(~is_real), outputs


def _build_convolution_indices(
    segments: list[Segment], cached_spans: Iterable[range], width: int, history: int
) -> tuple[Positions, Positions]:
    """Return indices that put each segment's `history` predecessors before it, and indices that undo this.

    The first array indexes the concatenation of the row, `history` zeros, and the last `history` inputs of
    each cached span. The second has the index in the result of each of the row's positions.
    """
    ends = [START, *(span[-1] for span in cached_spans)]
    outside = {end: width + index * history + np.arange(history) for index, end in enumerate(ends)}
    sources, outputs = np.empty(width + len(segments) * history, np.int64), np.empty(width, np.int64)
    for index, segment in enumerate(segments):
        positions, parent = np.arange(segment.span.start, segment.span.stop), _parent_position(segment)
        outputs[positions] = positions + (index + 1) * history
        sources[outputs[positions]] = positions
        if parent in outside:
            predecessors = outside[parent]
        else:
            predecessors = sources[outputs[parent] + 1 - history : outputs[parent] + 1]
        first = outputs[positions[0]]
        sources[first - history : first] = predecessors
    return sources, outputs
