"""Which rank and microbatch runs each sequence. Every rank derives the same plan from lengths alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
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

Rows = list[int]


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
    """`microbatches[rank]` lists that rank's microbatches of rows. An empty one stands for a dummy."""

    def __init__(self, planner: Planner, batch: Batch, rows: Rows) -> None:
        self.planner, self.batch, self.rows = planner, batch, rows
        self.lengths = [len(sequence.tokens) for sequence in batch.sequences]
        self.prefixes = None
        if planner.layout == "shared_prefix":
            self.prefixes = Prefixes([sequence.tokens for sequence in batch.sequences])

        cuts = [self._cut(groups) for groups in self._spread(self._groups())]
        most = max(map(len, cuts))
        self.microbatches: list[list[Rows]] = [cut + [[]] * (most - len(cut)) for cut in cuts]

    def layout_of(self, rows: Rows) -> str:
        return "packed" if self.prefixes and self._gain(self._trie_spans(rows)) < 0 else self.planner.layout

    def positions(self, rows: Rows) -> int:
        """How many positions the model is fed for this microbatch."""
        return _length(self._spans(rows)) if rows else DUMMY_TOKENS

    def cost(self, rows: Rows) -> float:
        return sum(self._span_cost(start, end) for start, end in self._spans(rows))

    def _spans(self, rows: Rows) -> list[tuple[int, int]]:
        """For each row, the stretch of it that is computed."""
        if self.planner.layout in DENSE_LAYOUTS:
            return [(0, self._width(rows))] * len(rows)
        spans = self._trie_spans(rows)
        return spans if self._gain(spans) >= 0 else [(0, end) for _, end in spans]

    def _trie_spans(self, rows: Rows) -> list[tuple[int, int]]:
        """As `_spans`, if all that can be shared is."""
        walk = self.prefixes.walk(rows) if self.prefixes else ((row, 0) for row in rows)
        return [(shared, self.lengths[row]) for row, shared in walk]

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

    def _width(self, rows: Rows) -> int:
        if self.planner.layout == "global":
            return self.batch.longest
        return max((self.lengths[row] for row in rows), default=0)

    def _span_cost(self, start: int, end: int) -> float:
        # A token costs about 24 d^2 in a block's linear layers, and 4 d for each key that it reads.
        return (end - start) * (1 + (start + end) / (12 * self.planner.hidden_size))

    def _groups(self) -> list[list[Rows]]:
        """Groups, which prefer to stay together, of units, which must."""
        units: dict[int, Rows] = {}
        for row in self.rows:
            units.setdefault(row // 2 if self.batch.paired else row, []).append(row)
        if not self.prefixes:
            return [[unit] for unit in units.values()]
        groups: dict[int, list[Rows]] = {}
        for unit in units.values():
            groups.setdefault(self.batch.groups[unit[0]], []).append(unit)
        return list(groups.values())

    def _spread(self, groups: list[list[Rows]]) -> list[list[list[Rows]]]:
        if self.planner.ranks == 1:
            return [groups]
        # Every rank computes a start that all rows share, so it is no reason to prefer one.
        everywhere = self._stem_cost(self.rows)
        priced = []
        for units in groups:
            if len(units) == 1:
                priced.append(Group(0, [self.cost(units[0]) - everywhere]))
            else:
                stem = self._stem_cost([row for unit in units for row in unit])
                priced.append(Group(stem - everywhere, [self.cost(unit) - stem for unit in units]))
        shares = []
        for held in balance(priced, self.planner.ranks):
            share: dict[int, list[Rows]] = {}
            for group, unit in held:
                share.setdefault(group, []).append(groups[group][unit])
            shares.append(list(share.values()))
        return shares

    def _stem_cost(self, rows: Rows) -> float:
        return self._span_cost(0, min((start for start, _ in self._trie_spans(rows)[1:]), default=0))

    def _cut(self, groups: list[list[Rows]]) -> list[Rows]:
        if self.planner.sort and self.prefixes:
            # Here neighbours should share a start; like lengths would save nothing.
            place = self.prefixes.place
            groups = [sorted(units, key=lambda unit: place[unit[0]]) for units in groups]
            groups.sort(key=lambda units: place[units[0][0]])
        elif self.planner.sort:
            groups = sorted(groups, key=lambda units: -max(self.lengths[row] for row in units[0]))

        if size := self.planner.size:
            units = [unit for units in groups for unit in units]
            return [_joined(units[start : start + size]) for start in range(0, len(units), size)]

        budget = self.planner.max_tokens
        assert budget, "a planner needs a size or a token budget"
        pieces: list[Rows] = []
        for units in groups:
            whole = _joined(units)
            fits = len(units) == 1 or (
                self.positions(whole) <= budget and self._real(whole) <= MOST_SHARING * budget
            )
            pieces += [whole] if fits else units
        return self._fill(pieces, budget)

    def _real(self, rows: Rows) -> int:
        return sum(self.lengths[row] for row in rows)

    def _fill(self, pieces: list[Rows], budget: int) -> list[Rows]:
        microbatches: list[Rows] = []
        last: Rows = []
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


def _joined(units: list[Rows]) -> Rows:
    return [row for unit in units for row in unit]
