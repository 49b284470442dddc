"""Which rank and microbatch runs each sequence. Every rank derives the same plan from lengths alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from padless.layout.balance import Group, balance
from padless.layout.prefixes import Prefixes

if TYPE_CHECKING:
    from padless.batch import Batch

LAYOUTS = ("global", "per_microbatch", "packed", "shared_prefix")
DENSE_LAYOUTS = LAYOUTS[:2]
DUMMY_TOKENS = 2
# Real tokens a microbatch, in budgets. A GPU's attention copies a shared prefix for each of its readers.
MOST_SHARING = 16
# Those copies cost about a seventh of a token's work, or less in a wide model: an estimate from bytes moved.
COPIES_PER_TOKEN = 7

Numbers = list[int]  # places in `Batch.sequences`


@dataclass(frozen=True)
class Planner:
    layout: str
    max_tokens: int | None = None  # computed positions a microbatch, or
    size: int | None = None  # sequences (or pairs) a microbatch
    sort: bool = True
    ranks: int = 1
    hidden_size: int = 1024  # sets the price of attention against the linear layers
    sharing_costs: bool = False  # as on a GPU; a microbatch then shares only if that repays

    def __str__(self) -> str:
        return str(self.size) if self.size else f"up to {self.max_tokens:,} positions"

    def with_layout(self, layout: str) -> Planner:
        return replace(self, layout=layout)

    def plan(self, batch: Batch, rows: Iterable[int] | None = None) -> Plan:
        return Plan(self, batch, list(range(len(batch)) if rows is None else rows))


class Plan:
    """`microbatches[rank]` lists that rank's microbatches of sequences. An empty one stands for a dummy."""

    def __init__(self, planner: Planner, batch: Batch, rows: list[int]) -> None:
        self.planner, self.batch, self.rows = planner, batch, rows
        self.numbers = [number for row in rows for number in batch.numbers[row]]
        self.lengths = [len(sequence.tokens) for sequence in batch.sequences]
        self.prefixes = None
        if planner.layout == "shared_prefix":
            self.prefixes = Prefixes([sequence.tokens for sequence in batch.sequences])

        cuts = [self._cut(groups) for groups in self._spread(self._groups())]
        self.microbatches = _with_dummies(cuts)

    @cached_property
    def split_rows(self) -> set[int]:
        """Episodes whose sequences are too many for one microbatch."""
        row_of = self.batch.row_of
        homes = Counter(
            row for share in self.microbatches for numbers in share for row in {row_of[n] for n in numbers}
        )
        return {row for row, count in homes.items() if count > 1}

    def microbatches_of(self, rows: set[int]) -> list[list[Numbers]]:
        """As `microbatches`, with only those that hold a part of one of these rows."""
        return _with_dummies(
            [
                [numbers for numbers in share if any(self.batch.row_of[n] in rows for n in numbers)]
                for share in self.microbatches
            ]
        )

    def layout_of(self, numbers: Numbers) -> str:
        return (
            "packed" if self.prefixes and self._gain(self._trie_spans(numbers)) < 0 else self.planner.layout
        )

    def positions(self, numbers: Numbers) -> int:
        """How many positions the model is fed for this microbatch."""
        return _length(self._spans(numbers)) if numbers else DUMMY_TOKENS

    def cost(self, numbers: Numbers) -> float:
        return sum(self._span_cost(start, end) for start, end in self._spans(numbers))

    def _spans(self, numbers: Numbers) -> list[tuple[int, int]]:
        """For each sequence, the stretch of it that is computed."""
        if self.planner.layout in DENSE_LAYOUTS:
            return [(0, self._width(numbers))] * len(numbers)
        spans = self._trie_spans(numbers)
        return spans if self._gain(spans) >= 0 else [(0, end) for _, end in spans]

    def _trie_spans(self, numbers: Numbers) -> list[tuple[int, int]]:
        """As `_spans`, if all that can be shared is."""
        walk = self.prefixes.walk(numbers) if self.prefixes else ((number, 0) for number in numbers)
        return [(shared, self.lengths[number]) for number, shared in walk]

    def _gain(self, spans: list[tuple[int, int]]) -> int:
        """The work that sharing saves, less what it adds. Whole numbers, so that parts add up exactly.

        Once anything in a microbatch is shared, all its keys are copied and its attention runs forward twice.
        """
        if not self.planner.sharing_costs:
            return 0
        token = 36 * self.planner.hidden_size  # `_span_cost`'s 1, where a forward pass reads a key for 2
        return sum(
            start * (token + 3 * start) - end * token // COPIES_PER_TOKEN - (end - start) * (start + end)
            for start, end in spans
        )

    def _width(self, numbers: Numbers) -> int:
        if self.planner.layout == "global":
            return self.batch.longest
        return max((self.lengths[number] for number in numbers), default=0)

    def _span_cost(self, start: int, end: int) -> float:
        # A token costs about 24 d^2 in a block's linear layers, and 4 d for each key that it reads.
        return (end - start) * (1 + (start + end) / (12 * self.planner.hidden_size))

    def _groups(self) -> list[list[Numbers]]:
        """Groups, which prefer to stay together, of units, which must."""
        wholes: dict[int, Numbers] = {}
        for row in self.rows:
            wholes.setdefault(row // 2 if self.batch.paired else row, []).extend(self.batch.numbers[row])
        units = [
            unit
            for whole in wholes.values()
            for unit in ([whole] if self._stays_whole(whole) else [[number] for number in whole])
        ]
        if not self.prefixes:
            return [[unit] for unit in units]
        groups: dict[int, list[Numbers]] = {}
        for unit in units:
            groups.setdefault(self.batch.groups[self.batch.row_of[unit[0]]], []).append(unit)
        return list(groups.values())

    def _stays_whole(self, numbers: Numbers) -> bool:
        if len(numbers) < 2 or self.batch.paired:
            return bool(numbers)
        return len(numbers) <= self.planner.size if self.planner.size else self._fits(numbers)

    def _fits(self, numbers: Numbers) -> bool:
        budget = self.planner.max_tokens or 0
        return self.positions(numbers) <= budget and self._real(numbers) <= MOST_SHARING * budget

    def _spread(self, groups: list[list[Numbers]]) -> list[list[list[Numbers]]]:
        if self.planner.ranks == 1:
            return [groups]
        # Every rank computes a start that all sequences share, so it is no reason to prefer one.
        everywhere = self._stem_cost(self.numbers)
        priced = []
        for units in groups:
            if len(units) == 1:
                priced.append(Group(0, [self.cost(units[0]) - everywhere]))
            else:
                stem = self._stem_cost([number for unit in units for number in unit])
                priced.append(Group(stem - everywhere, [self.cost(unit) - stem for unit in units]))
        shares = []
        for held in balance(priced, self.planner.ranks):
            share: dict[int, list[Numbers]] = {}
            for group, unit in held:
                share.setdefault(group, []).append(groups[group][unit])
            shares.append(list(share.values()))
        return shares

    def _stem_cost(self, numbers: Numbers) -> float:
        return self._span_cost(0, min((start for start, _ in self._trie_spans(numbers)[1:]), default=0))

    def _cut(self, groups: list[list[Numbers]]) -> list[Numbers]:
        if self.planner.sort and self.prefixes:
            # Here neighbours should share a start; like lengths would save nothing.
            place = self.prefixes.place
            groups = [sorted(units, key=lambda unit: place[unit[0]]) for units in groups]
            groups.sort(key=lambda units: place[units[0][0]])
        elif self.planner.sort:
            groups = sorted(groups, key=lambda units: -max(self.lengths[number] for number in units[0]))

        if size := self.planner.size:
            microbatches: list[Numbers] = []
            for unit in (unit for units in groups for unit in units):
                if not microbatches or len(microbatches[-1]) + len(unit) > size * (1 + self.batch.paired):
                    microbatches.append([])
                microbatches[-1] += unit
            return microbatches

        pieces: list[Numbers] = []
        for units in groups:
            whole = _joined(units)
            pieces += [whole] if len(units) == 1 or self._fits(whole) else units
        assert self.planner.max_tokens, "a planner needs a size or a token budget"
        return self._fill(pieces, self.planner.max_tokens)

    def _real(self, numbers: Numbers) -> int:
        return sum(self.lengths[number] for number in numbers)

    def _fill(self, pieces: list[Numbers], budget: int) -> list[Numbers]:
        microbatches: list[Numbers] = []
        last: Numbers = []
        distinct = gain = width = real = 0
        for piece in pieces:
            real += self._real(piece)
            if self.planner.layout in DENSE_LAYOUTS:
                width = max(width, self._width(piece))
                used = width * (len(piece) + (len(microbatches[-1]) if last else 0))
            else:
                # Exact in trie order; in any other it misses some sharing, so the budget still holds.
                joined, before = self._trie_spans(last + piece), self._trie_spans(last)
                distinct += _length(joined) - _length(before)
                gain += self._gain(joined) - self._gain(before)
                used = distinct if gain >= 0 else real
            if not last or used > budget or real > MOST_SHARING * budget:
                microbatches.append([])
                spans, width, real = self._trie_spans(piece), self._width(piece), self._real(piece)
                distinct, gain = _length(spans), self._gain(spans)
            microbatches[-1] += piece
            last = piece
        return microbatches


def _length(spans: list[tuple[int, int]]) -> int:
    return sum(end - start for start, end in spans)


def _joined(units: list[Numbers]) -> Numbers:
    return [number for unit in units for number in unit]


def _with_dummies(shares: list[list[Numbers]]) -> list[list[Numbers]]:
    most = max(map(len, shares))
    return [share + [[]] * (most - len(share)) for share in shares]
