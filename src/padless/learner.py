"""`score` and `update`: the one microbatch loop."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import Diverged, UserError
from padless.kernels.pass_runner import OutputFnFactory, run_passes
from padless.layout.inputs import Layout, check_column, restore_rows
from padless.layout.microbatch import SeqIds
from padless.layout.padding_stats import PaddingStats
from padless.layout.passes import Pass
from padless.layout.plan import Plan, Planner
from padless.losses.additivity import LossArguments, check_additive, loss_identity, rows_to_check
from padless.losses.sums import Loss, Mean, sum_metrics
from padless.model.routers import RouterLoss
from padless.optim import Optimizer
from padless.parallel.fsdp import ParallelModel


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float]  # loss, grad_norm, lr, any aux_loss, and the loss's own
    plan: Plan
    counts_routing: bool = False

    @property
    def padding(self) -> PaddingStats:
        return PaddingStats.from_plan(self.plan, self.counts_routing)


class Target(Protocol):
    """Changes what a policy's outputs are, as `Divergence` does."""

    def output_fns(self, plan: Plan) -> OutputFnFactory: ...


@dataclass
class Learner:
    """A policy, a frozen model, a critic or a reward model. Every rank passes it the same whole batch."""

    weights: ParallelModel[Any]
    planner: Planner
    layout: Layout
    optimizer: Optimizer | None = None
    scoring: Callable[[], AbstractContextManager[Any]] = nullcontext  # LoRA's reference switches adapters off
    router_loss: RouterLoss | None = None
    # Given the metrics of a step's first update, why it must not be applied.
    veto: Callable[[dict[str, float]], str | None] = lambda _: None
    updates: int = 0  # in this step
    moved_in_step: bool = False  # also by an update that failed half-way
    _checked_losses: set[Hashable] = field(default_factory=set, init=False)

    @property
    def has_moved(self) -> bool:
        """Whether it has been updated, in this run or before a resume."""
        return bool(self.optimizer and self.optimizer.has_stepped)

    def score(self, batch: Batch, skip: Tensor | None = None, against: Target | None = None) -> Tensor:
        """The model's `[N, R]` outputs, on the CPU. Rows marked in `skip` come back as zeros."""
        plan = self._plan(batch, skip)
        readouts = against.output_fns(plan) if against else None
        with self.scoring():
            column = self._score(plan, readouts)
        return column if skip is None else column.masked_fill_(skip[:, None], 0)

    def update(
        self,
        batch: Batch,
        loss: Callable[..., Loss],
        skip: Tensor | None = None,
        against: Target | None = None,
        **columns: Tensor | None,
    ) -> Update:
        """One optimizer step on the sum of `loss(outputs, **columns)` over the batch's rows.

        Columns are `[N]` or `[N, R]`. `skip` `[N]` marks rows whose loss and gradient are known to be zero.
        The first update with a loss calls it a few more times, to check that it is a sum over its rows.
        """
        assert self.optimizer, "this model is frozen"
        ranks, plan = self.weights.ranks, self._plan(batch, skip)
        given = {name: column for name, column in columns.items() if column is not None}
        for name, column in given.items():
            check_column(name, column, batch)

        def loss_of(rows: list[int], outputs: Tensor) -> Loss:
            index = torch.tensor(rows, dtype=torch.long)
            if self.router_loss and skip is not None:
                index, outputs = index[~skip[index]], outputs[~skip[index].to(ranks.device)]
            own = {name: column[index].to(ranks.device, non_blocking=True) for name, column in given.items()}
            return _as_loss(loss(outputs, **columns | own))

        identity = loss_identity(loss), frozenset(given)  # a further column may switch a further term on
        is_checked = identity in self._checked_losses or ranks.device.type == "meta"  # which has no values
        to_check = [] if is_checked else rows_to_check(batch, skip)
        outputs_to_check: dict[int, Tensor] = {}  # by row

        readouts = against.output_fns(plan) if against else None
        if self.router_loss:
            self.router_loss.start_counting()
            if not plan.is_one_pass:
                deque(self.run_passes(plan.scoring_passes), maxlen=0)  # its hooks count; no output is wanted
                self.router_loss.finish_counting()
        parts = []
        for numbers, outputs in self.run_passes(plan.passes, readouts):
            rows, outputs = restore_rows(outputs, batch, numbers)
            outputs_to_check |= {
                row: outputs[index].detach().to("cpu", copy=True)
                for index, row in enumerate(rows)
                if row in to_check
            }
            result = loss_of(rows, outputs)
            (result.total * self.weights.loss_scale).backward()
            parts.append({"loss": Mean(result.total.detach())} | result.metrics)
            del outputs, result  # their graph holds on to all that they read of earlier passes
        if not plan.seq_ids:  # so that every step logs the same keys
            parts.append(
                {"loss": Mean()} | loss_of([], torch.zeros(0, batch.width, device=ranks.device)).metrics
            )

        sums = sum_metrics(ranks.gather(sum_metrics(parts)))
        self.optimizer.reduce_gradients()
        total, norm = float(sums.pop("loss").total), self.optimizer.gradient_norm()
        means = {name: float(mean) for name, mean in sums.items()}
        try:
            if to_check and self._check_loss(partial(loss, **columns), batch, outputs_to_check, given):
                self._checked_losses.add(identity)
            if not (math.isfinite(total) and math.isfinite(norm)):
                _refuse_missing_scores(batch, given)
                raise Diverged(
                    f"The loss is {total} and the gradient's norm {norm}, so the update was not applied."
                )
            if reason := not self.updates and self.veto(means):
                raise UserError(reason)
        except UserError:
            self.optimizer.zero_grad()
            raise
        self.moved_in_step = True
        self.optimizer.step(norm)
        self.updates += 1
        metrics = {"loss": total, "grad_norm": norm, "lr": self.optimizer.lr}
        if self.router_loss:
            metrics["aux_loss"] = self.router_loss.value
        return Update(metrics | means, plan, counts_routing=bool(self.router_loss))

    def _check_loss(
        self, loss: Callable[..., Loss], batch: Batch, own: dict[int, Tensor], columns: dict[str, Tensor]
    ) -> bool:
        """Collective. `own` has this rank's outputs by row. Returns whether the check was conclusive."""
        ranks = self.weights.ranks
        outputs = {row: each for share in ranks.gather(own) for row, each in share.items()}
        rows = sorted(outputs)
        sample = LossArguments(
            torch.stack([outputs[row] for row in rows]),
            {name: column[rows].detach() for name, column in columns.items()},
            batch.select(rows).response_mask,
        )
        verdict: bool | UserError
        try:
            verdict = check_additive(loss, sample.map(lambda each: each.to(ranks.device)), batch.paired)
        except UserError as error:
            verdict = error
        verdict = ranks.gather(verdict)[0]  # ranks that disagreed would wait for each other for ever
        if isinstance(verdict, UserError):
            raise verdict
        return verdict

    def _plan(self, batch: Batch, skip: Tensor | None) -> Plan:
        if batch.sequences and not any(each.replies or each.response_length for each in batch.sequences):
            raise UserError(
                "This batch holds only prompts, so it has no token to score or to train on. Under "
                'reads="prompts", examples carry no reply. Use the batch of `run.rollout(step)`, or declare '
                '@recipe(..., reads="replies") to train on the replies in the data.'
            )
        if skip is None:
            return self.planner.plan(batch)
        if skip.shape != (len(batch),) or (batch.paired and (skip[0::2] != skip[1::2]).any()):
            raise ValueError(f"skip must be [{len(batch)}], and skip both rows of a pair or neither.")
        if self.router_loss:  # such rows still route. `score` runs them too, to round as `update` does
            return self.planner.plan(batch)
        return self.planner.plan(batch, (~skip).nonzero()[:, 0].tolist())

    @torch.no_grad()
    def _score(self, plan: Plan, readouts: OutputFnFactory | None) -> Tensor:
        batch, ranks = plan.batch, self.weights.ranks
        own = [outputs.float() for _, outputs in self.run_passes(plan.scoring_passes, readouts)]
        flat = torch.cat(own).cpu() if own else torch.zeros(0)
        column = torch.zeros(len(batch), batch.width)
        for share, values in zip(plan.scoring_passes, ranks.gather_arrays(flat.numpy())):
            numbers = [number for each in share for number in each.microbatch.loss_seqs]
            lengths = [batch.sequences[number].response_length for number in numbers]
            for number, outputs in zip(numbers, torch.from_numpy(values).split(lengths)):
                column[batch.seq_rows[number], batch.response_slices[number]] = outputs
        return column

    def run_passes(
        self, shares: list[list[Pass]], readouts: OutputFnFactory | None = None
    ) -> Iterator[tuple[SeqIds, Tensor]]:
        """This rank's share of a plan's passes."""
        ranks = self.weights.ranks

        def until_stopped() -> Iterator[Pass]:
            for number, each in enumerate(shares[ranks.rank], 1):
                ranks.stop_if_asked()
                if each.backward:  # as an update's last pass always is
                    self.weights.before_backward(is_last=number == len(shares[ranks.rank]))
                yield each

        try:
            yield from run_passes(self.weights.module, self.layout, until_stopped(), ranks.device, readouts)
        finally:
            self.weights.release()


def _refuse_missing_scores(batch: Batch, columns: dict[str, Tensor]) -> None:
    """A NaN in a column with one value for each episode comes from the rewards, not from the model."""
    for name, column in columns.items():
        if any(batch.episodes) and column.ndim == 1 and column.isnan().any():
            raise UserError(
                f"`{name}` holds NaN, so the update was not applied. `run.reward` gives NaN to a sample that "
                "has no score: in the recipe, take a group's statistics with nanmean or nansum."
            )


def _as_loss(result: object) -> Loss:
    if isinstance(result, Loss) and isinstance(result.total, Tensor) and result.total.numel() == 1:
        return result
    total = result.total if isinstance(result, Loss) else result
    found = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else type(total).__name__
    found = f"Loss({found})" if isinstance(result, Loss) else found
    raise UserError(f"A loss must return Loss(a scalar tensor), as Loss((weights * x).sum()), not {found}.")
