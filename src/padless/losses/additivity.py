"""Checks that a loss is a sum over its rows, so that it does not depend on the microbatches.

The loss is called on a sample of rows together, one row at a time, and with more padding. Its value and its
gradient with respect to the model's outputs must be the same each way. The model is not run again.
"""

import inspect
import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import UserError, first_line
from padless.losses.reduction import Loss

SAMPLE_SIZE = 16  # rows, or pairs
# Gradients may differ by this fraction of their norm, beyond what rounding explains.
GRADIENT_TOLERANCE = 1e-3
VALUE_TOLERANCE = 2e-2  # a loss may add its terms up in bf16
ROUNDING = 1e-6  # the relative error of a long sum in fp32
NOISE_TRIALS = 16
# How many of a loss's `[n]` integer arguments may be positions within a row, such as where an answer starts
# and stops. The check tries every such combination.
MAX_POSITION_COLUMNS = 2
JITTER = 0.25  # the standard deviation of the noise that is added to the model's outputs
_REMEDY = (
    "so training would depend on how the batch is cut into microbatches. The update was not applied.\n"
    "Return a weighted sum, such as Loss((weights * losses).sum()), with the denominators in the weights: "
    "weights=token_weights(mask). Compute whatever compares rows (a mean, a maximum, whitening) in the "
    "recipe, and pass every per-row value to `update` as a keyword tensor."
)


@dataclass(frozen=True)
class LossArguments:
    """The tensors of one call of a loss, with the mask that tells response tokens from padding."""

    outputs: Tensor  # [n, R]
    columns: dict[str, Tensor]  # each [n] or [n, R]
    response_mask: Tensor  # [n, R]

    def map(self, change: Callable[[Tensor], Tensor]) -> "LossArguments":
        columns = {name: change(column) for name, column in self.columns.items()}
        return LossArguments(change(self.outputs), columns, change(self.response_mask))

    def __getitem__(self, rows: slice) -> "LossArguments":
        return self.map(lambda tensor: tensor[rows])


def loss_identity(loss: Callable[..., Loss]) -> Hashable:
    """Return a hashable id that is the same for all partials and closures of one loss function.

    Recipes build those anew in every step, and the function should be checked only once.
    """
    function = _unwrap(loss)
    return getattr(function, "__code__", None) or id(type(function))


def rows_to_check(batch: Batch, skip: Tensor) -> list[int]:
    """Return the indices of a few of the batch's samples to check the loss on, the same on all ranks.

    Skipped samples are left out, and preference pairs stay together.
    """
    unit_size = 2 if batch.paired else 1
    starts = [
        start
        for start in range(0, len(batch), unit_size)
        if all(batch.sizes[start : start + unit_size]) and not skip[start]
    ]
    chosen = random.Random(0).sample(starts, min(SAMPLE_SIZE, len(starts)))
    return [start + offset for start in chosen for offset in range(unit_size)]


def check_additive(loss: Callable[..., Loss], rows: LossArguments, paired: bool) -> bool:
    """Raise `UserError` if the loss depends on which samples it receives together, or on their padded width.

    Returns whether the check was conclusive, which it is not if the loss has no gradient on these samples.
    """
    device, unit_size = rows.outputs.device, 2 if paired else 1
    varied = rows
    if len(rows.outputs) == unit_size:  # make up a second row or pair, to have something to compare
        varied = rows.map(lambda x: torch.cat([x, x / 2 if x.is_floating_point() else x]))
        rows = rows.map(lambda x: torch.cat([x, x]))
    # A resumed run checks again, and must still draw the same random numbers as an uninterrupted one.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        jittered = _jitter(varied)
        together = _evaluate_if_possible(loss, jittered)
        if together and together.gradient.any():
            rows = jittered
        else:
            together = _evaluate_or_refuse(loss, rows)
        conclusive = bool(together.gradient.any() and together.gradient.isfinite().all())
        if conclusive:
            _compare(loss, rows, together, unit_size)
    return conclusive


def check_additive_with_entropy(loss: Callable[..., Loss], rows: LossArguments, paired: bool) -> bool:
    """Do as `check_additive`, and again for the gradient with respect to `rows.columns["entropy"]`.

    The two gradients are checked apart, or the larger would hide a fault in a small entropy bonus.
    """

    @wraps(loss)
    def of_entropy(entropy: Tensor, _outputs: Tensor, **columns: Tensor) -> Loss:
        return loss(_outputs, entropy=entropy, **columns)

    columns = rows.columns | {"_outputs": rows.outputs}
    swapped = LossArguments(columns.pop("entropy"), columns, rows.response_mask)
    return check_additive(loss, rows, paired) | check_additive(of_entropy, swapped, paired)


@dataclass(frozen=True)
class _Evaluation:
    """The value and the gradient of one call of a loss."""

    value: float
    gradient: Tensor  # [n, R] with respect to the outputs, and 0 at the padding


def _evaluate(loss: Callable[..., Loss], rows: LossArguments) -> _Evaluation:
    outputs = rows.outputs.detach().requires_grad_()
    copies = replace(rows, outputs=outputs).map(torch.clone)  # a loss may write to its arguments
    total, gradient = loss(copies.outputs, **copies.columns).total, torch.zeros_like(outputs)
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, [outputs], materialize_grads=True)
    return _Evaluation(float(total.detach()), gradient.where(rows.response_mask, 0))


def _evaluate_if_possible(loss: Callable[..., Loss], rows: LossArguments) -> _Evaluation | None:
    """Evaluate the loss on made-up arguments. Return None if it fails on them, as a correct loss may."""
    try:
        result = _evaluate(loss, rows)
    except Exception:
        return None
    return result if result.gradient.isfinite().all() else None


def _evaluate_or_refuse(loss: Callable[..., Loss], rows: LossArguments) -> _Evaluation:
    try:
        return _evaluate(loss, rows)
    except Exception as error:
        raise UserError(
            f"The loss {_describe(loss)} fails when it is given {len(rows.outputs)} of the rows "
            f"({type(error).__name__}: {first_line(error)}), {_REMEDY}"
        ) from error


def _compare(loss: Callable[..., Loss], rows: LossArguments, together: _Evaluation, unit_size: int) -> None:
    """Raise if the loss or its gradient changes when samples are passed singly, or with more padding.

    `together` is the result on all samples at once. `unit_size` is 2 if the samples form preference pairs,
    else 1.
    """
    count, width = rows.outputs.shape
    name, noun = _describe(loss), "pair" if unit_size == 2 else "row"
    parts = [
        _evaluate_or_refuse(loss, rows[start : start + unit_size]) for start in range(0, count, unit_size)
    ]
    tolerance = float(GRADIENT_TOLERANCE * together.gradient.norm())
    noise = cache(partial(_measure_noise, loss, rows, together))  # only if there is a difference to explain

    def differs(gradient: Tensor) -> bool:
        distance = float((gradient - together.gradient).norm())
        return not (distance <= tolerance or distance <= tolerance + noise())  # NaN differs too

    value = sum(part.value for part in parts)
    scale = sum(abs(part.value) for part in parts) + float((together.gradient * rows.outputs).abs().sum())
    value_differs = abs(value - together.value) > VALUE_TOLERANCE * scale and noise() <= tolerance
    if value_differs or differs(torch.cat([part.gradient for part in parts])):
        sample = f"{count // unit_size} {noun}s"
        found = f"{sample} give different gradients together and one at a time"
        if f"{together.value:.3g}" != f"{value:.3g}":
            found = f"{sample} give {together.value:.3g} together and {value:.3g} one at a time"
        raise UserError(f"The loss {name} is not a sum over its {noun}s: in a check, {found}, {_REMEDY}")

    # Skip the check with more padding at a width of 1: a reward model's outputs are never padded.
    trials = (_evaluate_if_possible(loss, widened) for widened in _widened_variants(rows))
    first = next(trials) if width > 1 else None
    if first and all(differs(trial.gradient[:, width:]) for trial in chain([first], trials) if trial):
        raise UserError(
            f"The loss {name} changes with the padding of its [n, R] arguments, so a row's gradient would "
            "depend on the longest response in its step. The update was not applied.\n"
            "Reduce over a row's own tokens: in place of x.mean(-1) or a division by x.shape[1], pass "
            'weights=token_weights(mask, "sequence_mean") and return Loss((weights * x).sum()).'
        )


def _measure_noise(loss: Callable[..., Loss], rows: LossArguments, together: _Evaluation) -> float:
    """Return a generous bound on how far rounding, or the loss's own randomness, moves its gradient."""
    distances = []
    for seed in range(NOISE_TRIALS):
        factors = 1 + ROUNDING * _seeded_randn_like(rows.outputs[:, :1], seed)
        rounded = _evaluate_if_possible(loss, replace(rows, outputs=rows.outputs * factors)) or together
        distances.append((rounded.gradient - together.gradient).norm())
    return 3 * float(max(distances))


def _jitter(rows: LossArguments) -> LossArguments:
    """Return the loss's arguments with noise in the outputs and in all-zero tensors, so that no term is 0.

    A first update hides mistakes: the policy still equals its reference, and all advantages may be 0.
    """
    outputs, mask = rows.outputs, rows.response_mask
    size = (outputs.abs() + JITTER * _seeded_randn_like(outputs)).abs()
    columns = dict(rows.columns)
    for seed, (name, column) in enumerate(rows.columns.items(), 1):
        if not column.any() and column.is_floating_point():
            noise = _seeded_randn_like(column, seed).sigmoid()
            columns[name] = noise * mask if column.ndim == 2 else noise
    signed = size.where(outputs > 0, -size)  # so that log-probs stay negative
    return LossArguments(signed.where(mask, 0), columns, mask)


def _widened_variants(rows: LossArguments) -> Iterator[LossArguments]:
    """Yield the loss's arguments with more left padding, once for each guess at which ones are positions.

    An `[n]` integer tensor may hold a position within each row, which must then shift with the padding.
    """
    wide, width = _widen(rows), rows.outputs.shape[1]
    names = [
        name for name, column in rows.columns.items() if column.ndim == 1 and column.dtype == torch.int64
    ]
    for moved in chain.from_iterable(combinations(names, count) for count in range(MAX_POSITION_COLUMNS + 1)):
        yield replace(wide, columns=wide.columns | {name: wide.columns[name] + width for name in moved})


def _widen(rows: LossArguments) -> LossArguments:
    """Left-pad the loss's arguments to twice their width, each with the pad value that it already uses."""
    padded_rows = (~rows.response_mask[:, 0]).nonzero()[:, 0].tolist()

    def widen(tensor: Tensor) -> Tensor:
        if tensor.ndim == 1:
            return tensor
        # If no row is padded, guess the pad value: True for an all-false mask, which may be a padding mask,
        # and otherwise zero.
        marks_padding = tensor.dtype == torch.bool and not tensor.any()
        pad = tensor[padded_rows[0], 0].item() if padded_rows else marks_padding
        return torch.cat([torch.full_like(tensor, pad), tensor], dim=1)

    return rows.map(widen)


def _seeded_randn_like(like: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


def _unwrap(loss: Callable[..., Loss]) -> Any:
    """Return the function inside any partials and decorators."""
    while isinstance(loss := inspect.unwrap(loss), partial):
        loss = loss.func
    return loss


def _describe(loss: Callable[..., Loss]) -> str:
    """Return the loss's name and source location, for an error message."""
    function = _unwrap(loss)
    if code := getattr(function, "__code__", None):
        return f"`{code.co_name}` ({code.co_filename}, line {code.co_firstlineno})"
    return f"`{type(function).__name__}`"
