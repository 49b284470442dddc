"""The `Learner`, whose `score` and `update` run a model over a batch, one microbatch at a time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import Diverged, UserError
from padless.kernels.pass_runner import OutputFnFactory, run_passes
from padless.layout.inputs import Layout, check_column, restore_rows
from padless.layout.microbatch import SeqIds
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Plan, Planner
from padless.layout.schedule import Pass
from padless.losses.additivity import LossArguments, check_additive, loss_identity, rows_to_check
from padless.losses.reduction import Loss, Mean, sum_metrics

if TYPE_CHECKING:  # recipes import this module before their first output, and these are slow to import
    from padless.model.fsdp import ParallelModel
    from padless.model.routers import RouterLoss
    from padless.optim import Optimizer


@dataclass(frozen=True)
class Update:
    """The result of `Learner.update`. Pass it to `step.log_update`.

    Attributes:
        metrics: `loss`, `grad_norm`, `lr`, `aux_loss` if there is a router loss, and the loss's own metrics.
        plan: How the batch was divided among ranks and microbatches.
        counts_routing: Whether the update counted the tokens of each expert, for a router loss.
    """

    metrics: dict[str, float]
    plan: Plan
    counts_routing: bool = False

    @property
    def padding(self) -> PaddingStats:
        """The update's token counts: computed, padding, saved by sharing prefixes, and left out by `skip`."""
        return PaddingStats.from_plan(self.plan, self.counts_routing)


class ScoringTarget(Protocol):
    """The type of `against=` in `score` and `update`: it replaces each log-prob with another value.

    `Divergence`, which gives each token's divergence from a teacher, is the one that padless provides.
    """

    def output_fns(self, plan: Plan) -> OutputFnFactory: ...


@dataclass
class Learner:
    """A model that a recipe scores or trains: a policy, a reference, a teacher, a critic or a reward model.

    `score` and `update` are collective: every rank must call them, with the same entire batch. They divide
    the batch among ranks and microbatches themselves, and their results do not depend on that division.

    Attributes:
        weights: The model, replicated or sharded over the ranks.
        planner: Cuts a batch into microbatches.
        layout: Turns a microbatch into padded rows or a packed row.
        optimizer: None for a frozen model.
        scoring: The context manager in which `score` runs. For a LoRA run's reference, it disables adapters.
        router_loss: The load-balancing loss of a mixture of experts, if it is in use.
        veto: Given the loss's metrics in a step's first update, returns a reason to stop the run, or None.
        updates: The number of updates so far in the current step.
        moved_in_step: Whether the weights may have changed in this step, even by an update that then failed.
    """

    weights: ParallelModel[Any]
    planner: Planner
    layout: Layout
    optimizer: Optimizer | None = None
    scoring: Callable[[], AbstractContextManager[Any]] = nullcontext
    router_loss: RouterLoss | None = None
    veto: Callable[[dict[str, float]], str | None] = lambda _: None
    updates: int = 0
    moved_in_step: bool = False
    _checked_losses: set[Hashable] = field(default_factory=set, init=False)

    @property
    def has_moved(self) -> bool:
        """Whether the model has been updated at least once, in this process or before a resume."""
        return bool(self.optimizer and self.optimizer.has_stepped)

    def score(self, batch: Batch, skip: Tensor | None = None, against: ScoringTarget | None = None) -> Tensor:
        """Run the model without gradients, and return its output for each response token.

        Args:
            batch: The N rows to score.
            skip: `[N]` bool, true for rows that need not be computed. They come back as zeros.
            against: A `Divergence`, to get each token's divergence from a teacher in place of its log-prob.

        Returns:
            A left-padded `[N, R]` fp32 tensor on the CPU, the same on every rank. It holds a policy's
            log-probs, a critic's values or a reward model's scores.
        """
        plan = self._plan(batch, skip)
        output_fns = against.output_fns(plan) if against else None
        with self.scoring():
            column = self._score(plan, output_fns)
        return column if skip is None else column.masked_fill_(skip[:, None], 0)

    def update(
        self,
        batch: Batch,
        loss: Callable[..., Loss],
        skip: Tensor | None = None,
        against: ScoringTarget | None = None,
        **columns: Tensor | None,
    ) -> Update:
        """Take one optimizer step on the sum of `loss(outputs, **columns)` over the batch's rows.

        Args:
            batch: The N rows to train on.
            loss: Is called for each microbatch, with the model's `[n, R]` outputs for its n rows and the same
                rows of each tensor in `columns`. It must return a sum over those rows. The first update with
                a new loss calls it a few more times, to check that.
            skip: `[N]` bool, true for rows whose loss and gradient are known to be zero. They are left out.
            against: A `Divergence`, to give the loss each token's divergence in place of its log-prob.
            **columns: `[N]` or `[N, R]` tensors, such as weights and advantages. None is passed on as it is.

        Raises:
            UserError: If the loss is not a sum over rows, or if the loss or its gradient is not finite. The
                weights are then unchanged.
        """
        assert self.optimizer, "this model is frozen"
        ranks, plan = self.weights.ranks, self._plan(batch, skip)
        tensors = {name: column for name, column in columns.items() if column is not None}
        for name, column in tensors.items():
            check_column(name, column, batch)

        def compute_loss(rows: list[int], outputs: Tensor) -> Loss:
            index = torch.tensor(rows, dtype=torch.long)
            if self.router_loss and skip is not None:  # the skipped rows ran, but only for the router loss
                index, outputs = index[~skip[index]], outputs[~skip[index].to(ranks.device)]
            selected = {
                name: column[index].to(ranks.device, non_blocking=True) for name, column in tensors.items()
            }
            return _validate_loss(loss(outputs, **columns | selected))

        identity = loss_identity(loss), frozenset(tensors)  # a further column may switch a further term on
        is_checked = identity in self._checked_losses or ranks.device.type == "meta"  # meta has no values
        to_check = [] if is_checked else rows_to_check(batch, skip)
        outputs_to_check: dict[int, Tensor] = {}  # by row

        output_fns = against.output_fns(plan) if against else None
        if self.router_loss:
            self.router_loss.start_counting()
            if not plan.is_one_pass:  # its gradient needs the expert counts of the entire update first
                deque(self.run_passes(plan.scoring_passes), maxlen=0)
                self.router_loss.finish_counting()
        microbatch_metrics = []
        for seq_ids, outputs in self.run_passes(plan.passes, output_fns):
            rows, outputs = restore_rows(outputs, batch, seq_ids)
            outputs_to_check |= {
                row: outputs[index].detach().to("cpu", copy=True)
                for index, row in enumerate(rows)
                if row in to_check
            }
            result = compute_loss(rows, outputs)
            (result.total * self.weights.loss_scale).backward()
            microbatch_metrics.append({"loss": Mean(result.total.detach())} | result.metrics)
            del outputs, result  # their graph would keep the cached prefixes that they read alive
        if not plan.seq_ids:  # every row was skipped, but every step should log the same keys
            no_outputs = torch.zeros(0, batch.width, device=ranks.device)
            microbatch_metrics.append({"loss": Mean()} | compute_loss([], no_outputs).metrics)

        sums = sum_metrics(ranks.gather(sum_metrics(microbatch_metrics)))
        self.optimizer.reduce_gradients()
        total, norm = float(sums.pop("loss").total), self.optimizer.gradient_norm()
        means = {name: float(mean) for name, mean in sums.items()}
        try:
            if to_check and self._check_loss(partial(loss, **columns), batch, outputs_to_check, tensors):
                self._checked_losses.add(identity)
            if not (math.isfinite(total) and math.isfinite(norm)):
                _refuse_missing_scores(batch, tensors)
                raise Diverged(
                    f"The loss is {total} and the gradient's norm {norm}, so the update was not applied."
                )
            if not self.updates and (reason := self.veto(means)):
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

    def run_passes(
        self, by_rank: list[list[Pass]], output_fns: OutputFnFactory | None = None
    ) -> Iterator[tuple[SeqIds, Tensor]]:
        """Run this rank's microbatches, and yield `(seq_ids, flat outputs)` as sequences are finished.

        `by_rank` is every rank's schedule, from a `Plan`. A stop signal takes effect between microbatches.
        """
        ranks = self.weights.ranks
        passes = by_rank[ranks.rank]

        def until_stopped() -> Iterator[Pass]:
            for number, pass_ in enumerate(passes, 1):
                ranks.stop_if_asked()
                if pass_.backward:  # an update's last pass always runs backward
                    self.weights.before_backward(is_last=number == len(passes))
                yield pass_

        try:
            yield from run_passes(self.weights.module, self.layout, until_stopped(), ranks.device, output_fns)
        finally:
            self.weights.release()

    def _check_loss(
        self,
        loss: Callable[..., Loss],
        batch: Batch,
        local_outputs: dict[int, Tensor],
        columns: dict[str, Tensor],
    ) -> bool:
        """Raise unless the loss is a sum over samples, and return whether the check was conclusive.

        Every rank must call this. `local_outputs` has the model's outputs, by row, for those of the rows to
        check that this rank computed.
        """
        ranks = self.weights.ranks
        outputs = {row: output for by_row in ranks.gather(local_outputs) for row, output in by_row.items()}
        rows = sorted(outputs)
        sample = LossArguments(
            torch.stack([outputs[row] for row in rows]),
            {name: column[rows].detach() for name, column in columns.items()},
            batch.select(rows).response_mask,
        )
        verdict: bool | UserError
        try:
            verdict = check_additive(loss, sample.map(lambda tensor: tensor.to(ranks.device)), batch.paired)
        except UserError as error:
            verdict = error
        verdict = ranks.gather(verdict)[0]  # ranks that disagreed would wait for each other for ever
        if isinstance(verdict, UserError):
            raise verdict
        return verdict

    def _plan(self, batch: Batch, skip: Tensor | None) -> Plan:
        if batch.sequences and not any(seq.replies or seq.response_length for seq in batch.sequences):
            raise UserError(
                "This batch holds only prompts, so it has no token to score or to train on. Under "
                'reads="prompts", examples carry no reply. Use the batch of `run.rollout(step)`, or declare '
                '@recipe(..., reads="replies") to train on the replies in the data.'
            )
        if skip is None:
            return self.planner.plan(batch)
        if skip.shape != (len(batch),) or (batch.paired and (skip[0::2] != skip[1::2]).any()):
            raise ValueError(
                f"`skip` must have shape [{len(batch)}], and be equal for both rows of each preference pair."
            )
        # A mixture-of-experts router loss counts the rows in `skip` too, so they must run. `score` also runs
        # them, so that it gets the same microbatches, and the same rounding, as `update`.
        if self.router_loss:
            return self.planner.plan(batch)
        return self.planner.plan(batch, (~skip).nonzero()[:, 0].tolist())

    @torch.no_grad()
    def _score(self, plan: Plan, output_fns: OutputFnFactory | None) -> Tensor:
        batch, ranks = plan.batch, self.weights.ranks
        local = [outputs.float() for _, outputs in self.run_passes(plan.scoring_passes, output_fns)]
        flat = torch.cat(local).cpu() if local else torch.zeros(0)
        column = torch.zeros(len(batch), batch.width)
        for passes, values in zip(plan.scoring_passes, ranks.gather_arrays(flat.numpy())):
            seq_ids = [seq_id for pass_ in passes for seq_id in pass_.microbatch.loss_seqs]
            lengths = [batch.sequences[seq_id].response_length for seq_id in seq_ids]
            for seq_id, outputs in zip(seq_ids, torch.from_numpy(values).split(lengths)):
                column[batch.seq_rows[seq_id], batch.response_slices[seq_id]] = outputs
        return column


def _refuse_missing_scores(batch: Batch, columns: dict[str, Tensor]) -> None:
    """Raise if a per-episode tensor passed to `update` holds NaN, which means that a reward is missing."""
    for name, column in columns.items():
        if any(batch.episodes) and column.ndim == 1 and column.isnan().any():
            raise UserError(
                f"`{name}` holds NaN, so the update was not applied. `run.reward` gives NaN to a sample that "
                "has no score: in the recipe, take a group's statistics with nanmean or nansum."
            )


def _validate_loss(result: object) -> Loss:
    """Return what a loss function returned, or raise unless that is a `Loss` with a scalar tensor."""
    if isinstance(result, Loss) and isinstance(result.total, Tensor) and result.total.numel() == 1:
        return result
    total = result.total if isinstance(result, Loss) else result
    found = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else type(total).__name__
    found = f"Loss({found})" if isinstance(result, Loss) else found
    raise UserError(
        f"A loss must return Loss(a scalar tensor), such as Loss((weights * x).sum()), not {found}."
    )
