"""Which rank and pass runs each token. Every rank derives the same plan from the token ids alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from padless.batch import Batch
from padless.layout.balance import Group, balance
from padless.layout.filling import Filling
from padless.layout.limits import Limits
from padless.layout.microbatch import Microbatch, Numbers, whole_parts
from padless.layout.passes import Pass, in_step, padded, training_passes


class Planner(Limits):
    def with_layout(self, layout: str) -> Planner:
        return replace(self, layout=layout)

    def plan(self, batch: Batch, rows: Iterable[int] | None = None) -> Plan:
        return Plan(self, batch, list(range(len(batch)) if rows is None else rows))


class Plan:
    def __init__(self, planner: Planner, batch: Batch, rows: list[int]) -> None:
        self.planner, self.batch, self.rows = planner, batch, rows
        self.numbers = [number for row in rows for number in batch.numbers[row]]
        self._shares = [Filling(planner, batch).passes(units) for units in self._spread(self._units())]
        self._dummy = Microbatch(batch, planner.layout, [])

    @cached_property
    def scoring(self) -> list[list[Pass]]:
        """Each rank's passes, all forward only: one for each microbatch."""
        return padded(self._shares, Pass(self._dummy, backward=False))

    @cached_property
    def passes(self) -> list[list[Pass]]:
        """Each rank's passes in an update. Each microbatch runs backward once."""
        return in_step([training_passes(share) for share in self._shares], self._dummy)

    @property
    def is_one_pass(self) -> bool:
        """Whether every token has run forward before any rank runs backward."""
        return all(len(share) <= 1 for share in self.passes)

    def _units(self) -> list[Numbers]:
        """The sequences of each row or pair, which a loss takes together."""
        units: dict[int, Numbers] = {}
        for row in self.rows:
            units.setdefault(row // 2 if self.batch.paired else row, []).extend(self.batch.numbers[row])
        return list(filter(None, units.values()))

    def _spread(self, units: list[Numbers]) -> list[list[Numbers]]:
        if self.planner.ranks == 1:
            return [units]
        by_example: dict[int, list[Numbers]] = {}
        for index, unit in enumerate(units):
            example = self.batch.groups[self.batch.row_of[unit[0]]]
            by_example.setdefault(example if self.planner.layout == "shared_prefix" else index, []).append(
                unit
            )
        groups = list(by_example.values())
        # Every rank computes a start that all sequences share, so it is no reason to prefer one.
        everywhere, priced = self._stem_cost(self.numbers), []
        for group in groups:
            stem = self._stem_cost([n for unit in group for n in unit]) if len(group) > 1 else everywhere
            priced.append(Group(stem - everywhere, [self._cost(unit) - stem for unit in group]))
        return [[groups[group][unit] for group, unit in held] for held in balance(priced, self.planner.ranks)]

    def _cost(self, numbers: Numbers) -> float:
        layout = self.planner.layout
        return self.planner.cost(
            Microbatch(self.batch, layout, whole_parts(self.batch, numbers, layout)).spans
        )

    def _stem_cost(self, numbers: Numbers) -> float:
        parts = whole_parts(self.batch, numbers, self.planner.layout)
        return self.planner.cost([(0, min((part.own for part in parts[1:]), default=0))])
