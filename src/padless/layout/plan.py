"""The plan of a batch: which rank computes each token, in which microbatch, and in which order.

Every rank derives the same plan from the token ids alone, so planning needs no communication. In order:

- `load_balance.py` assigns sequences to ranks.
- `prefix_passes.py` picks the prefixes that are computed separately and cached.
- `packing.py` packs the remaining tokens into microbatches.
- `microbatch_balance.py` regroups those so that ranks do not wait for each other, using `split_by_cost.py`.
- `schedule.py` orders the forward and backward passes.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import repeat

from padless.batch import Batch
from padless.layout.load_balance import Units, assign_to_ranks
from padless.layout.microbatch import Microbatch, PlanLimits, SeqIds
from padless.layout.microbatch_balance import balance_passes, can_balance_passes, is_better
from padless.layout.packing import Packer
from padless.layout.schedule import Pass, align_ranks, pad_with_dummies, schedule_training


class Planner(PlanLimits):
    """Divides batches among ranks and microbatches, under fixed limits such as the token budget."""

    def with_layout(self, layout: str) -> Planner:
        return replace(self, layout=layout)

    def plan(self, batch: Batch, rows: Iterable[int] | None = None) -> Plan:
        """Divide the batch's samples at the indices `rows`, by default all, among ranks and microbatches."""
        return Plan(self, batch, list(range(len(batch)) if rows is None else rows))


class Plan:
    """The microbatches that each rank runs, in order, to compute the given samples (`rows`) of a batch.

    `units_by_rank` fixes each rank's samples or preference pairs, as lists of sequence ids. By default they
    are assigned so as to balance the load.
    """

    def __init__(
        self, planner: Planner, batch: Batch, rows: list[int], units_by_rank: list[Units] | None = None
    ) -> None:
        self.planner, self.batch, self.rows = planner, batch, rows
        self.seq_ids = [seq_id for row in rows for seq_id in batch.seq_ids[row]]
        self._dummy = Microbatch(batch, planner.layout, [])
        assignments = (
            repeat(units_by_rank) if units_by_rank else assign_to_ranks(planner, batch, self._group_units())
        )
        self._units_by_rank = next(assignments)
        packers = [Packer(planner, batch, units) for units in self._units_by_rank]
        self._forward_passes = [packer.schedule(packer.microbatches) for packer in packers]
        if can_balance_passes(planner):
            self._balance_passes(next(assignments), packers)

    def for_planner(self, planner: Planner) -> Plan:
        """Plan the same samples under another model's microbatch limits, keeping each on the same rank."""
        return self if planner == self.planner else Plan(planner, self.batch, self.rows, self._units_by_rank)

    @cached_property
    def scoring_passes(self) -> list[list[Pass]]:
        """For each rank, the model calls that score the batch: one forward pass for each microbatch."""
        return pad_with_dummies(self._forward_passes, Pass(self._dummy, backward=False))

    @cached_property
    def passes(self) -> list[list[Pass]]:
        """For each rank, the model calls of an update, in order. Each microbatch runs backward once."""
        return self._schedule_update(self._forward_passes)

    @property
    def is_one_pass(self) -> bool:
        """Whether an update takes just one forward and backward call of the model on each rank."""
        return all(len(passes) <= 1 for passes in self.passes)

    def _balance_passes(self, units_by_rank: list[Units], packers: list[Packer]) -> None:
        """Repack the microbatches so that those that run at the same time cost about the same on all ranks.

        The new packing replaces the greedy one only if it is estimated to be faster, and if it keeps no more
        prefixes' keys and values in memory between microbatches.
        """
        # A microbatch that reads what only a few episodes share could not be regrouped.
        packers = [
            packer
            if units == old_units and not packer.has_cached_repeats
            else Packer(self.planner, self.batch, units, cache_repeats=False)
            for units, old_units, packer in zip(units_by_rank, self._units_by_rank, packers)
        ]
        balanced = balance_passes(self.planner, packers)
        update = self._schedule_update(balanced)
        if is_better(self.planner, update, than=self._schedule_update(self._forward_passes)):
            self._units_by_rank, self._forward_passes = units_by_rank, balanced

    def _schedule_update(self, forward_passes: list[list[Pass]]) -> list[list[Pass]]:
        return align_ranks([schedule_training(passes) for passes in forward_passes], self._dummy)

    def _group_units(self) -> list[SeqIds]:
        """Return the sequence ids of each sample, or of each preference pair, which the loss needs together.

        A multi-turn sample may have several sequences.
        """
        units: dict[int, SeqIds] = {}
        for row in self.rows:
            units.setdefault(row // 2 if self.batch.paired else row, []).extend(self.batch.seq_ids[row])
        return [unit for unit in units.values() if unit]
