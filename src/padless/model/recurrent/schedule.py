"""Which tokens of a packed row a convolution or a scan takes together: indices, made once a pass."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from padless.layout.inputs import Places, Segment

START = -1  # the place before a sequence's first token
# A branch this near a known state scans the tokens between again, which costs less than one more state.
RESCANNED = 16
MOST_RUNS = 64  # in one call, which holds a state for each


class Run(NamedTuple):
    """Tokens that a scan takes in order, from the state after the place `origin`."""

    origin: int
    again: list[int]  # places whose outputs another run gives
    own: range

    @property
    def length(self) -> int:
        return len(self.again) + len(self.own)


def parent(segment: Segment) -> int:
    return segment.ancestors[-1][-1] if segment.ancestors else START


def runs_of(segments: list[Segment], ends: Iterable[int]) -> list[Run]:
    """Cuts segments where others branch off, and after each of `ends`. A run follows its origin's."""
    ends = set(ends)
    marks = sorted(ends | {parent(segment) for segment in segments})
    nearest: dict[int, tuple[int, list[int]]] = {}  # for a mark without a state: the origin, and the way on
    runs = []
    for segment in segments:
        origin, again = nearest.get(parent(segment), (parent(segment), []))
        start, stop = segment.own.start, segment.own.stop
        for mark in marks[bisect_left(marks, start) : bisect_left(marks, stop)]:
            run = Run(origin, again, range(start, mark + 1))
            if mark in ends or run.length > RESCANNED:
                runs.append(run)
                origin, again, start = mark, [], mark + 1
            else:
                nearest[mark] = origin, [*again, *run.own]
        if start < stop:
            runs.append(Run(origin, again, range(start, stop)))
    return runs


def calls_of(runs: list[Run], call_cost: int) -> Iterator[list[Run]]:
    """Runs of like length that do not wait for each other, longest first. `call_cost` is in tokens."""
    origins = {run.origin for run in runs}
    depths: dict[int, int] = {}
    levels: dict[int, list[Run]] = {}
    for run in runs:
        depths[run.own[-1]] = depth = depths.get(run.origin, 0) + 1
        # Those that none waits for all go last, where they have the most company.
        levels.setdefault(depth if run.own[-1] in origins else len(runs) + 1, []).append(run)
    for _, level in sorted(levels.items()):
        call: list[Run] = []
        for run in sorted(level, key=lambda run: -run.length):
            # Padding takes memory too, so a run never gets much more than its own length.
            most = run.length + min(call_cost, run.length + RESCANNED)
            if call and (call[0].length > most or len(call) == MOST_RUNS):
                yield call
                call = []
            call.append(run)
        yield call


def padded(calls: list[list[Run]], width: int) -> tuple[Places, Places, Places]:
    """All calls' `[n, T]` end to end: the place that each reads, which are padding, and each place's own."""
    total = sum(len(call) * call[0].length for call in calls)
    sources, real, outputs = np.empty(total, np.int64), np.zeros(total, bool), np.empty(width, np.int64)
    start = 0
    for call in calls:
        for run in call:
            first, stop = start + len(run.again), start + run.length
            sources[start:first], sources[first:stop] = run.again, np.arange(run.own.start, run.own.stop)
            real[start:stop], outputs[run.own.start : run.own.stop] = True, np.arange(first, stop)
            start += call[0].length
            sources[stop:start] = run.own[-1]
    return sources, np.flatnonzero(~real), outputs


def with_histories(
    segments: list[Segment], past: Iterable[range], width: int, reach: int
) -> tuple[Places, Places]:
    """The row with its `reach` predecessors before each segment, and where each place is in that.

    It indexes the row, then `reach` zeros, then the last `reach` inputs up to the end of each of `past`.
    """
    ends = [START, *(stretch[-1] for stretch in past)]
    outside = {end: width + number * reach + np.arange(reach) for number, end in enumerate(ends)}
    sources, outputs = np.empty(width + len(segments) * reach, np.int64), np.empty(width, np.int64)
    for number, segment in enumerate(segments):
        own, before = np.arange(segment.own.start, segment.own.stop), parent(segment)
        outputs[own] = own + (number + 1) * reach
        sources[outputs[own]] = own
        sources[outputs[own[0]] - reach : outputs[own[0]]] = (
            outside[before]
            if before in outside
            else sources[outputs[before] + 1 - reach : outputs[before] + 1]
        )
    return sources, outputs
