"""Which rank and pass runs each token. Every rank derives the same plan from the token ids alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from padless.batch import Batch
from padless.layout.filling import Filling
from padless.layout.limits import Limits
from padless.layout.microbatch import Microbatch, Numbers
from padless.layout.passes import Pass, in_step, padded, training_passes
from padless.layout.spreading import Units, spread


class Planner(Limits):
    def with_layout(self, layout: str) -> Planner:
        return replace(self, layout=layout)

    def plan(self, batch: Batch, rows: Iterable[int] | None = None) -> Plan:
        return Plan(self, batch, list(range(len(batch)) if rows is None else rows))


class Plan:
    def __init__(
        self, planner: Planner, batch: Batch, rows: list[int], units: list[Units] | None = None
    ) -> None:
        """`units` are each rank's, if that is settled already."""
        self.planner, self.batch, self.rows = planner, batch, rows
        self.numbers = [number for row in rows for number in batch.numbers[row]]
        self._by_rank = units or spread(planner, batch, self._units())
        self._shares = [Filling(planner, batch).passes(own) for own in self._by_rank]
        self._dummy = Microbatch(batch, planner.layout, [])

    def under(self, planner: Planner) -> Plan:
        """For another model, with every sequence on the same rank."""
        return self if planner == self.planner else Plan(planner, self.batch, self.rows, self._by_rank)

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
