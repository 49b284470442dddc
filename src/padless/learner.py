"""`score` and `update`: the one microbatch loop."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import Diverged
from padless.layout.inputs import check_column, restore
from padless.layout.padding import Padding
from padless.layout.plan import Plan, Planner
from padless.layout.rows import Layout
from padless.losses.sums import Loss, Mean, add_up
from padless.model.optimizer import Optimizer
from padless.model.weights import Weights


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float]  # loss, grad_norm, lr, and the loss's own
    plan: Plan

    @property
    def padding(self) -> Padding:
        return Padding.of(self.plan)


@dataclass
class Learner:
    """A policy, a reference or a critic. Every rank passes it the same whole batch."""

    weights: Weights[Any]
    planner: Planner
    layout: Layout
    optimizer: Optimizer | None = None
    scoring: Callable[[], AbstractContextManager[Any]] = nullcontext  # LoRA's reference switches adapters off
    updates: int = 0  # in this step

    @property
    def has_moved(self) -> bool:
        """Whether it has been updated, in this run or before a resume."""
        return bool(self.optimizer and self.optimizer.has_stepped)

    @torch.no_grad()
    def score(self, batch: Batch, skip: Tensor | None = None) -> Tensor:
        """The model's `[N, R]` outputs, on the CPU. Rows marked in `skip` come back as zeros."""
        column = torch.zeros(len(batch), batch.width, device=self.weights.ranks.device)
        with self.scoring():
            for rows, outputs in self._forwards(batch, self._plan(batch, skip)):
                if rows:
                    column[rows] = outputs
        return self.weights.ranks.sum(column).cpu()

    def update(
        self, batch: Batch, loss: Callable[..., Loss], skip: Tensor | None = None, **columns: Tensor | None
    ) -> Update:
        """One optimizer step on the sum of `loss(outputs, **columns)` over the batch's rows.

        Columns are `[N]` or `[N, R]`. `skip` `[N]` marks rows whose loss and gradient are known to be zero.
        """
        assert self.optimizer, "this model is frozen"
        ranks, plan = self.weights.ranks, self._plan(batch, skip)
        given = {name: column.to(ranks.device) for name, column in columns.items() if column is not None}
        for name, column in given.items():
            check_column(name, column, batch)

        def loss_of(rows: list[int], outputs: Tensor) -> Loss:
            index = torch.tensor(rows, dtype=torch.long, device=ranks.device)
            return loss(outputs, **columns | {name: column[index] for name, column in given.items()})

        parts = []
        for rows, outputs in self._forwards(batch, plan):
            result = loss_of(rows, outputs) if rows else Loss(outputs.sum() * 0)
            (result.total * self.weights.loss_scale).backward()
            parts.append({"loss": Mean(result.total.detach())} | result.metrics)
        if not plan.rows:  # so that every step logs the same keys
            parts.append(
                {"loss": Mean()} | loss_of([], torch.zeros(0, batch.width, device=ranks.device)).metrics
            )

        sums = add_up(ranks.gather(add_up(parts)))
        total, norm = float(sums.pop("loss").total), self.optimizer.gradient_norm()
        if not (math.isfinite(total) and math.isfinite(norm)):
            self.optimizer.zero_grad()
            raise Diverged(
                f"The loss is {total} and the gradient's norm {norm}, so the update was not applied."
            )
        ranks.mid_step = True
        self.optimizer.step(norm)
        self.updates += 1
        metrics = {"loss": total, "grad_norm": norm, "lr": self.optimizer.lr}
        return Update(metrics | {name: float(mean) for name, mean in sums.items()}, plan)

    def _plan(self, batch: Batch, skip: Tensor | None) -> Plan:
        if skip is None:
            return self.planner.plan(batch)
        if skip.shape != (len(batch),) or (batch.paired and (skip[0::2] != skip[1::2]).any()):
            raise ValueError(f"skip must be [{len(batch)}], and skip both rows of a pair or neither.")
        return self.planner.plan(batch, (~skip).nonzero()[:, 0].tolist())

    def _forwards(self, batch: Batch, plan: Plan) -> Iterator[tuple[list[int], Tensor]]:
        """This rank's microbatches: their rows and `[n, R]` outputs. A dummy has no rows."""
        ranks, model = self.weights.ranks, self.weights.module
        try:
            for rows in plan.microbatches[ranks.rank]:
                ranks.stop_if_asked()
                if rows:
                    microbatch, layout = batch.select(rows), replace(self.layout, name=plan.layout_of(rows))
                    yield rows, restore(model(layout(microbatch).to(ranks.device)), microbatch)
                else:
                    yield rows, model(self.layout.dummy().to(ranks.device))
        finally:
            self.weights.release()
