"""The `Learner`, whose `score` and `update` run a model over a batch, one microbatch at a time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import compress, starmap
from operator import add
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import Diverged, UserError
from padless.images.identity import has_images, image_keys
from padless.kernels.pass_runner import OutputFnFactory, run_passes
from padless.layout.inputs import Layout, restore_rows
from padless.layout.microbatch import SeqIds
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Plan, Planner
from padless.layout.schedule import Pass
from padless.losses.additivity import (
    LossArguments,
    check_additive,
    check_additive_with_entropy,
    loss_identity,
    rows_to_check,
)
from padless.losses.reduction import Loss, Mean, sum_metrics, top_quantile
from padless.losses.term import LossTerm, check_rows, join_terms

if TYPE_CHECKING:  # recipes import this module before their first output, and these are slow to import
    from padless.model.fsdp import ParallelModel
    from padless.model.routers import RouterLoss
    from padless.model.vision.features import ImageFeatures
    from padless.optim import Optimizer

_OutputsByRow = dict[int, list[Tensor]]  # a row's `[R]` outputs, followed by its entropy if its loss reads it


@dataclass(frozen=True)
class Update:
    """The result of `Learner.update`. Pass it to `step.log_update`.

    Attributes:
        metrics: `loss`, `grad_norm`, `lr`, `aux_loss` if there is a router loss, and the loss's own metrics.
            Each of `extra_losses` adds `<name>/loss` and its own metrics, and `loss` is the sum of all.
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
        image_features: Gives the vision tower's outputs for the images in a batch.
        router_loss: The load-balancing loss of a mixture of experts, if it is in use.
        veto: Given the loss's metrics in a step's first update, returns a reason to stop the run, or None.
        updates: The number of updates so far in the current step.
        moved_in_step: Whether the weights may have changed in this step, even by an update that then failed.
        has_other_loss: Whether an update in this process has had `extra_losses` or has read the entropy.
    """

    weights: ParallelModel[Any]
    planner: Planner
    layout: Layout
    optimizer: Optimizer | None = None
    scoring: Callable[[], AbstractContextManager[Any]] = nullcontext
    image_features: ImageFeatures | None = None
    router_loss: RouterLoss | None = None
    veto: Callable[[dict[str, float]], str | None] = lambda _: None
    updates: int = 0
    moved_in_step: bool = False
    has_other_loss: bool = False
    _checked_losses: set[Hashable] = field(default_factory=set, init=False)

    @property
    def has_moved(self) -> bool:
        """Whether the model has been updated at least once, in this process or before a resume."""
        return bool(self.optimizer and self.optimizer.has_stepped)

    @overload
    def score(
        self, batch: Batch, skip: Tensor | None = ..., against: ScoringTarget | None = ...
    ) -> Tensor: ...

    @overload
    def score(
        self,
        batch: Batch,
        skip: Tensor | None = ...,
        against: ScoringTarget | None = ...,
        *,
        with_entropy: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def score(
        self,
        batch: Batch,
        skip: Tensor | None = None,
        against: ScoringTarget | None = None,
        *,
        with_entropy: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Run the model without gradients, and return its output for each response token.

        Args:
            batch: The N rows to score.
            skip: `[N]` bool, true for rows that need not be computed. They come back as zeros.
            against: A `Divergence`, to get each token's divergence from a teacher in place of its log-prob.
            with_entropy: Whether to return a second tensor, with the entropy of each token's distribution.

        Returns:
            A left-padded `[N, R]` fp32 tensor on the CPU, the same on every rank. It holds a policy's
            log-probs, a critic's values or a reward model's scores.
        """
        check_rows(batch, skip)
        plan = self._plan(batch, skip)
        output_fns = against.output_fns(plan) if against else None
        with self.scoring():
            columns = self._score(plan, output_fns, with_entropy)
        if skip is not None:
            columns.masked_fill_(skip[:, None], 0)
        return (columns[0], columns[1]) if with_entropy else columns[0]

    def high_entropy_tokens(self, batch: Batch, mask: Tensor, share: float) -> Tensor:
        """Return the `share` of the tokens in the `[N, R]` `mask` at which the model's entropy is highest.

        The threshold is over the whole batch, so a share below 1 takes a forward pass.
        """
        if share >= 1:
            return mask
        _, entropy = self.score(batch, skip=~mask.any(-1), with_entropy=True)
        return top_quantile(entropy, mask, share)

    def update(
        self,
        batch: Batch,
        loss: Callable[..., Loss],
        skip: Tensor | None = None,
        against: ScoringTarget | None = None,
        *,
        with_entropy: bool = False,
        extra_losses: Mapping[str, LossTerm] | None = None,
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
            with_entropy: Whether to pass the loss `entropy=`, the differentiable `[n, R]` entropy of each
                token's distribution.
            extra_losses: Further losses to add, each over its own batch, by the prefix of its metrics. All
                batches share microbatches, so a prompt that they have in common is computed once.
            **columns: `[N]` or `[N, R]` tensors, such as weights and advantages. None is passed on as it is.

        Raises:
            UserError: If a loss is not a sum over rows, or if the loss or its gradient is not finite. The
                weights are then unchanged.
        """
        assert self.optimizer, "this model is frozen"
        if against and extra_losses:
            raise UserError("An update cannot combine `against` with `extra_losses`, which need log-probs.")
        if extra_losses and not (
            isinstance(extra_losses, Mapping) and all(isinstance(x, LossTerm) for x in extra_losses.values())
        ):
            raise TypeError(
                '`extra_losses` takes a dict such as {"sft": LossTerm(batch, loss, weights=...)}.'
            )
        terms = {"": LossTerm(batch, loss, skip, with_entropy=with_entropy, **columns)}
        terms |= {f"{name}/": term for name, term in (extra_losses or {}).items()}  # by their metrics' prefix
        plan = self._plan(*join_terms(list(terms.values())))
        sums, outputs_to_check = self._accumulate_gradients(plan, terms, against)

        self.optimizer.reduce_gradients()
        totals = {f"{prefix}loss": float(sums.pop(f"{prefix}loss").total) for prefix in terms}
        total, norm = sum(totals.values()), self.optimizer.gradient_norm()
        means = totals | {name: float(mean) for name, mean in sums.items()}
        del means["loss"]  # under that name, the total of all terms is reported
        try:
            for prefix, local_outputs in outputs_to_check.items():
                if self._check_loss(terms[prefix], local_outputs):
                    self._checked_losses.add(_identity(prefix, terms[prefix]))
            if not (math.isfinite(total) and math.isfinite(norm)):
                for term in terms.values():
                    _refuse_missing_scores(term.batch, term.tensors)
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
        self.has_other_loss |= with_entropy or bool(extra_losses)
        metrics = {"loss": total, "grad_norm": norm, "lr": self.optimizer.lr}
        if self.router_loss:
            metrics["aux_loss"] = self.router_loss.value
        return Update(metrics | means, plan, counts_routing=bool(self.router_loss))

    def run_passes(
        self, by_rank: list[list[Pass]], output_fns: OutputFnFactory | None = None, with_entropy: bool = False
    ) -> Iterator[tuple[SeqIds, Tensor]]:
        """Run this rank's microbatches, and yield `(seq_ids, flat outputs)` as sequences are finished.

        `by_rank` is every rank's schedule, from a `Plan`. A stop signal takes effect between microbatches.
        """
        ranks, model = self.weights.ranks, self.weights.module
        passes = by_rank[ranks.rank]
        if with_entropy and not model.has_entropy:
            raise UserError("with_entropy=True needs a language model, not a critic or a reward model.")
        sequences = passes[0].microbatch.batch.sequences if passes else ()  # of all ranks
        if self.image_features and any(has_images(sequence.tokens) for sequence in sequences):
            self.image_features.fetch(_image_keys(passes))

        def until_stopped() -> Iterator[Pass]:
            for number, pass_ in enumerate(passes, 1):
                ranks.stop_if_asked()
                if pass_.backward:  # an update's last pass always runs backward
                    self.weights.before_backward(is_last=number == len(passes))
                yield pass_

        try:
            yield from run_passes(
                model,
                self.layout,
                until_stopped(),
                ranks.device,
                output_fns,
                with_entropy,
                self.image_features,
            )
        finally:
            self.weights.release()

    def _accumulate_gradients(
        self, plan: Plan, terms: dict[str, LossTerm], against: ScoringTarget | None
    ) -> tuple[dict[str, Mean], dict[str, _OutputsByRow]]:
        """Run an update's forward and backward passes.

        Returns the metrics of all ranks, and this rank's share of a sample of outputs for each loss that has
        yet to be checked.
        """
        ranks = self.weights.ranks
        to_check = {
            prefix: rows
            for prefix, term in terms.items()
            if _identity(prefix, term) not in self._checked_losses
            and ranks.device.type != "meta"  # which has no values
            and (rows := rows_to_check(term.batch, term.skip))
        }
        outputs_to_check: dict[str, _OutputsByRow] = {prefix: {} for prefix in to_check}
        metrics = []

        def compute_loss(prefix: str, rows: list[int], columns: list[Tensor]) -> Tensor:
            for index, row in enumerate(rows):
                if row in to_check.get(prefix, ()):
                    outputs_to_check[prefix][row] = [x[index].detach().to("cpu", copy=True) for x in columns]
            result = terms[prefix].compute(rows, *columns)
            named = {"loss": Mean(result.total.detach() if rows else 0.0)} | result.metrics
            metrics.append({prefix + name: mean for name, mean in named.items()})
            return result.total

        output_fns = against.output_fns(plan) if against else None
        if self.router_loss:
            self.router_loss.start_counting()
            if not plan.is_one_pass:  # its gradient needs the expert counts of the entire update first
                deque(self.run_passes(plan.scoring_passes), maxlen=0)
                self.router_loss.finish_counting()
        with_entropy = any(term.with_entropy for term in terms.values())
        for seq_ids, outputs in self.run_passes(plan.passes, output_fns, with_entropy):
            total = reduce(add, starmap(compute_loss, _split_by_term(terms, seq_ids, outputs)))
            (total * self.weights.loss_scale).backward()
            del outputs, total  # their graph would keep the cached prefixes that they read alive
        if self.image_features:
            self.image_features.backward()
        for prefix, term in terms.items():
            if not any(
                compress(term.batch.sizes, (~term.skip).tolist())
            ):  # it should still log the same keys
                no_rows = torch.zeros(1 + term.with_entropy, 0, term.batch.width, device=ranks.device)
                compute_loss(prefix, [], list(no_rows))
        return sum_metrics(ranks.gather(sum_metrics(metrics))), outputs_to_check

    def _check_loss(self, term: LossTerm, local_outputs: _OutputsByRow) -> bool:
        """Raise unless the loss is a sum over samples, and return whether the check was conclusive.

        Every rank must call this. `local_outputs` has the model's outputs for those of the rows to check that
        this rank computed.
        """
        ranks = self.weights.ranks
        by_row = {row: outputs for local in ranks.gather(local_outputs) for row, outputs in local.items()}
        rows = sorted(by_row)
        outputs, *entropy = map(torch.stack, zip(*(by_row[row] for row in rows)))
        columns = {name: column[rows].detach() for name, column in term.tensors.items()}
        columns |= zip(["entropy"], entropy)
        sample = LossArguments(outputs, columns, term.batch.select(rows).response_mask)
        check = check_additive_with_entropy if term.with_entropy else check_additive
        loss = partial(term.loss, **term.columns)
        verdict: bool | UserError
        try:
            verdict = check(loss, sample.map(lambda tensor: tensor.to(ranks.device)), term.batch.paired)
        except UserError as error:
            verdict = error
        verdict = ranks.gather(verdict)[0]  # ranks that disagreed would wait for each other for ever
        if isinstance(verdict, UserError):
            raise verdict
        return verdict

    def _plan(self, batch: Batch, skip: Tensor | None) -> Plan:
        # A mixture-of-experts router loss counts the rows in `skip` too, so they must run. `score` also runs
        # them, so that it gets the same microbatches, and the same rounding, as `update`.
        if skip is None or self.router_loss:
            return self.planner.plan(batch)
        return self.planner.plan(batch, (~skip).nonzero()[:, 0].tolist())

    @torch.no_grad()
    def _score(self, plan: Plan, output_fns: OutputFnFactory | None, with_entropy: bool) -> Tensor:
        """Return `[1, N, R]` outputs or, with the entropy, `[2, N, R]`."""
        batch, ranks, count = plan.batch, self.weights.ranks, 1 + with_entropy
        local = [
            outputs.float() for _, outputs in self.run_passes(plan.scoring_passes, output_fns, with_entropy)
        ]
        flat = torch.cat(local).cpu().flatten() if local else torch.zeros(0)
        columns = torch.zeros(count, len(batch), batch.width)
        for passes, values in zip(plan.scoring_passes, ranks.gather_arrays(flat.numpy())):
            seq_ids = [seq_id for pass_ in passes for seq_id in pass_.microbatch.loss_seqs]
            lengths = [batch.sequences[seq_id].response_length for seq_id in seq_ids]
            for seq_id, outputs in zip(seq_ids, torch.from_numpy(values).view(-1, count).split(lengths)):
                columns[:, batch.seq_rows[seq_id], batch.response_slices[seq_id]] = outputs.T
        return columns


def _identity(prefix: str, term: LossTerm) -> Hashable:
    """Return what tells a loss from those already checked. A further tensor may switch a further term on."""
    return prefix, loss_identity(term.loss), frozenset(term.tensors), term.with_entropy


def _image_keys(passes: list[Pass]) -> Iterator[int]:
    """Yield the key of each image that a rank's microbatches have tokens of, in order."""
    for microbatch, *_ in passes:
        for part in microbatch.slices:
            yield from image_keys(microbatch.batch.sequences[part.seq_id].tokens[part.new_start : part.stop])


def _split_by_term(
    terms: dict[str, LossTerm], seq_ids: SeqIds, outputs: Tensor
) -> Iterator[tuple[str, list[int], list[Tensor]]]:
    """Divide a microbatch's flat outputs among the losses. `seq_ids` ascend, and count through all batches.

    For each loss that has rows here, yields its prefix, those n rows of its own batch, and their `[n, R]`
    outputs, followed by their entropy if the loss reads it.
    """
    first_id = start = 0
    for prefix, term in terms.items():
        own_ids = [i - first_id for i in seq_ids if 0 <= i - first_id < len(term.batch.sequences)]
        stop = start + sum(term.batch.sequences[i].response_length for i in own_ids)
        if own_ids:
            own = outputs if len(own_ids) == len(seq_ids) else outputs[start:stop]
            flat = own.unbind(-1)[: 1 + term.with_entropy] if own.ndim == 2 else [own]
            restored = [restore_rows(values, term.batch, own_ids) for values in flat]
            yield prefix, restored[0][0], [column for _, column in restored]
        first_id, start = first_id + len(term.batch.sequences), stop


def _refuse_missing_scores(batch: Batch, columns: dict[str, Tensor]) -> None:
    """Raise if a tensor passed to `update` is NaN for a whole episode, as it is if a reward is missing."""
    for name, column in columns.items():
        if any(batch.episodes) and column.isnan().reshape(len(batch), -1).all(-1).any():
            raise UserError(
                f"`{name}` holds NaN, so the update was not applied. `run.reward` gives NaN to a sample that "
                "has no score: in the recipe, take a group's statistics with nanmean or nansum."
            )
