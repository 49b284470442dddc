"""Checks that a loss is a sum over its rows, which is what keeps it independent of the microbatches."""

import inspect
import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor

from padless.batch import Batch
from padless.errors import UserError, first_line
from padless.losses.sums import Loss

SAMPLE_SIZE = 16  # rows, or pairs
# Gradients may differ by this share of their norm, beyond what rounding explains.
GRADIENT_TOLERANCE = 1e-3
VALUE_TOLERANCE = 2e-2  # a loss may add its terms up in bf16
ROUNDING = 1e-6  # the relative error of a long sum in fp32
NOISE_TRIALS = 16
MAX_PLACES = 2  # columns that may hold a place in each row, such as where its answer starts and stops
JITTER = 0.25  # the standard deviation of what is added to the model's outputs
_REMEDY = (
    "so training would depend on how the batch is cut into microbatches. The update was not applied.\n"
    "Return a weighted sum, such as Loss((weights * losses).sum()), with the denominators in a column: "
    "weights=token_weights(mask). Compute whatever compares rows (a mean, a maximum, whitening) in the "
    "recipe, and pass all that differs from row to row to `update` as a column."
)


@dataclass(frozen=True)
class LossArguments:
    """The arguments of one call of a loss."""

    outputs: Tensor  # [n, R]
    columns: dict[str, Tensor]  # each [n] or [n, R]
    response_mask: Tensor  # [n, R]

    def map(self, change: Callable[[Tensor], Tensor]) -> "LossArguments":
        columns = {name: change(column) for name, column in self.columns.items()}
        return LossArguments(change(self.outputs), columns, change(self.response_mask))

    def __getitem__(self, rows: slice) -> "LossArguments":
        return self.map(lambda tensor: tensor[rows])


def loss_identity(loss: Callable[..., Loss]) -> Hashable:
    """The same for every `partial` or closure of one function, since recipes make these anew in each step."""
    function = _function_of(loss)
    return getattr(function, "__code__", None) or id(type(function))


def rows_to_check(batch: Batch, skip: Tensor | None) -> list[int]:
    """A sample of the rows that the loss will be given, in whole pairs. It is the same on every rank."""
    unit = 2 if batch.paired else 1
    starts = [
        start
        for start in range(0, len(batch), unit)
        if all(batch.sizes[start : start + unit]) and (skip is None or not skip[start])
    ]
    chosen = random.Random(0).sample(starts, min(SAMPLE_SIZE, len(starts)))
    return [start + offset for start in chosen for offset in range(unit)]


def check_additive(loss: Callable[..., Loss], rows: LossArguments, paired: bool) -> bool:
    """Raises `UserError` if the loss changes with which rows it gets together, or with their padded width.

    Returns False if it has no gradient on these rows, so that they show nothing.
    """
    device, unit = rows.outputs.device, 2 if paired else 1
    varied = rows
    if len(rows.outputs) == unit:  # a second one is made up, to have something to compare
        varied = rows.map(lambda each: torch.cat([each, each / 2 if each.is_floating_point() else each]))
        rows = rows.map(lambda each: torch.cat([each, each]))
    # A resumed run checks again, and must still draw the random numbers of the unbroken one.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        whole = _evaluate_if_possible(loss, jittered := _jittered(varied))
        if whole and whole.gradient.any():
            rows = jittered
        else:
            whole = _evaluate_or_refuse(loss, rows)
        if conclusive := bool(whole.gradient.any() and whole.gradient.isfinite().all()):
            _compare(loss, rows, whole, unit)
    return conclusive


@dataclass(frozen=True)
class _Result:
    value: float
    gradient: Tensor  # [n, R] with respect to the outputs, and 0 at the padding


def _evaluate(loss: Callable[..., Loss], rows: LossArguments) -> _Result:
    outputs = rows.outputs.detach().requires_grad_()
    copies = replace(rows, outputs=outputs).map(torch.clone)  # a loss may write to its arguments
    total, gradient = loss(copies.outputs, **copies.columns).total, torch.zeros_like(outputs)
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, [outputs], materialize_grads=True)
    return _Result(float(total.detach()), gradient.where(rows.response_mask, 0))


def _evaluate_if_possible(loss: Callable[..., Loss], rows: LossArguments) -> _Result | None:
    """For made-up arguments, which a correct loss is free to refuse."""
    try:
        result = _evaluate(loss, rows)
    except Exception:
        return None
    return result if result.gradient.isfinite().all() else None


def _evaluate_or_refuse(loss: Callable[..., Loss], rows: LossArguments) -> _Result:
    try:
        return _evaluate(loss, rows)
    except Exception as error:
        raise UserError(
            f"The loss {_name_of(loss)} fails when it is given {len(rows.outputs)} of the rows "
            f"({type(error).__name__}: {first_line(error)}), {_REMEDY}"
        ) from error


def _compare(loss: Callable[..., Loss], rows: LossArguments, whole: _Result, unit: int) -> None:
    count, width = rows.outputs.shape
    name, each = _name_of(loss), "pair" if unit == 2 else "row"
    parts = [_evaluate_or_refuse(loss, rows[start : start + unit]) for start in range(0, count, unit)]
    tolerance = float(GRADIENT_TOLERANCE * whole.gradient.norm())
    noise = cache(partial(_noise, loss, rows, whole))  # measured only if there is a difference to explain

    def differs(gradient: Tensor) -> bool:
        distance = float((gradient - whole.gradient).norm())
        return not (distance <= tolerance or distance <= tolerance + noise())  # NaN differs too

    value = sum(part.value for part in parts)
    scale = sum(abs(part.value) for part in parts) + float((whole.gradient * rows.outputs).abs().sum())
    value_differs = abs(value - whole.value) > VALUE_TOLERANCE * scale and noise() <= tolerance
    if value_differs or differs(torch.cat([part.gradient for part in parts])):
        together = f"{count // unit} {each}s"
        found = f"{together} have another gradient together than one at a time"
        if f"{whole.value:.3g}" != f"{value:.3g}":
            found = f"{together} give {whole.value:.3g} together and {value:.3g} one at a time"
        raise UserError(f"The loss {name} is not a sum over its {each}s: in a trial, {found}, {_REMEDY}")

    # A reward model's outputs are always one column wide.
    trials = (_evaluate_if_possible(loss, widened) for widened in _widenings(rows))
    first = next(trials) if width > 1 else None
    if first and all(differs(trial.gradient[:, width:]) for trial in chain([first], trials) if trial):
        raise UserError(
            f"The loss {name} changes with the padding of its [n, R] arguments, so a row's gradient would "
            "depend on the longest response in its step. The update was not applied.\n"
            "Reduce over a row's own tokens: in place of x.mean(-1) or a division by x.shape[1], pass "
            'weights=token_weights(mask, "sequence_mean") and return Loss((weights * x).sum()).'
        )


def _noise(loss: Callable[..., Loss], rows: LossArguments, whole: _Result) -> float:
    """A generous bound on how far the gradient moves by rounding alone, or by the loss's own random draws."""
    distances = []
    for seed in range(NOISE_TRIALS):
        rounded = replace(rows, outputs=rows.outputs * (1 + ROUNDING * _normal(rows.outputs[:, :1], seed)))
        distances.append(((_evaluate_if_possible(loss, rounded) or whole).gradient - whole.gradient).norm())
    return 3 * float(max(distances))


def _jittered(rows: LossArguments) -> LossArguments:
    """The same rows, with no term of the loss left at zero.

    A first update hides mistakes: the policy still equals its reference, and all advantages may be 0.
    """
    outputs, mask = rows.outputs, rows.response_mask
    size = (outputs.abs() + JITTER * _normal(outputs)).abs()
    columns = {
        name: column
        if column.any() or not column.is_floating_point()
        else _normal(column, seed).sigmoid() * (mask if column.ndim == 2 else 1)
        for seed, (name, column) in enumerate(rows.columns.items(), 1)
    }
    return LossArguments(
        size.where(outputs > 0, -size).where(mask, 0), columns, mask
    )  # log-probs stay negative


def _widenings(rows: LossArguments) -> Iterator[LossArguments]:
    """The rows with more padding. Any `[n]` columns of integers may be places in a row, which then move."""
    wide, width = _widened(rows), rows.outputs.shape[1]
    names = [name for name, each in rows.columns.items() if each.ndim == 1 and each.dtype == torch.int64]
    for moved in chain.from_iterable(combinations(names, count) for count in range(MAX_PLACES + 1)):
        yield replace(wide, columns=wide.columns | {name: wide.columns[name] + width for name in moved})


def _widened(rows: LossArguments) -> LossArguments:
    """Left-padded to twice the width, with what each column already holds at its padding."""
    padded_rows = (~rows.response_mask[:, 0]).nonzero()[:, 0].tolist()

    def widen(tensor: Tensor) -> Tensor:
        if tensor.ndim == 1:
            return tensor
        # With no padding to copy, a mask that is nowhere true is taken to mark padding.
        marks_padding = tensor.dtype == torch.bool and not tensor.any()
        pad = tensor[padded_rows[0], 0].item() if padded_rows else marks_padding
        return torch.cat([torch.full_like(tensor, pad), tensor], dim=1)

    return rows.map(widen)


def _normal(like: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


def _function_of(loss: Callable[..., Loss]) -> Any:
    while isinstance(loss := inspect.unwrap(loss), partial):
        loss = loss.func
    return loss


def _name_of(loss: Callable[..., Loss]) -> str:
    function = _function_of(loss)
    if code := getattr(function, "__code__", None):
        return f"`{code.co_name}` ({code.co_filename}, line {code.co_firstlineno})"
    return f"`{type(function).__name__}`"
