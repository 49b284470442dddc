"""Which rank and pass runs each token. Every rank derives the same plan from the token ids alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import repeat

from padless.batch import Batch
from padless.layout.limits import PlanLimits
from padless.layout.load_balance import Units, spreads
from padless.layout.microbatch import Microbatch, SeqIds
from padless.layout.packing import Packer
from padless.layout.pass_balance import is_better, is_levelled, level
from padless.layout.passes import Pass, in_step, padded, training_passes


class Planner(PlanLimits):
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
        self.seq_ids = [number for row in rows for number in batch.seq_ids[row]]
        self._dummy = Microbatch(batch, planner.layout, [])
        choices = repeat(units) if units else spreads(planner, batch, self._units())
        self._by_rank = next(choices)
        fillings = [Packer(planner, batch, own) for own in self._by_rank]
        self._shares = [filling.passes(filling.microbatches) for filling in fillings]
        if is_levelled(planner):
            self._level(next(choices), fillings)

    def for_planner(self, planner: Planner) -> Plan:
        """For another model, with every sequence on the same rank."""
        return self if planner == self.planner else Plan(planner, self.batch, self.rows, self._by_rank)

    @cached_property
    def scoring(self) -> list[list[Pass]]:
        """Each rank's passes, all forward only: one for each microbatch."""
        return padded(self._shares, Pass(self._dummy, backward=False))

    @cached_property
    def passes(self) -> list[list[Pass]]:
        """Each rank's passes in an update. Each microbatch runs backward once."""
        return self._in_step(self._shares)

    @property
    def is_one_pass(self) -> bool:
        """Whether every token has run forward before any rank runs backward."""
        return all(len(share) <= 1 for share in self.passes)

    def _level(self, by_rank: list[Units], fillings: list[Packer]) -> None:
        """Replaces the greedy plan with one of level passes, unless that is no faster or keeps more."""
        fillings = [
            filling if own == before else Packer(self.planner, self.batch, own)
            for own, before, filling in zip(by_rank, self._by_rank, fillings)
        ]
        shares = level(self.planner, fillings)
        if is_better(self.planner, self._in_step(shares), than=self._in_step(self._shares)):
            self._by_rank, self._shares = by_rank, shares

    def _in_step(self, shares: list[list[Pass]]) -> list[list[Pass]]:
        return in_step([training_passes(share) for share in shares], self._dummy)

    def _units(self) -> list[SeqIds]:
        """The sequences of each row or pair, which a loss takes together."""
        units: dict[int, SeqIds] = {}
        for row in self.rows:
            units.setdefault(row // 2 if self.batch.paired else row, []).extend(self.batch.seq_ids[row])
        return list(filter(None, units.values()))
