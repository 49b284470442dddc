"""What the model is fed for one microbatch, and the way back to `[n, R]` columns."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from padless.batch import Batch

Places = NDArray[np.int64]


class Segment(NamedTuple):
    """A stretch of a packed row. It attends to its ancestors, in order, and causally to itself.

    An ancestor that an earlier pass computed has places past the row's end: see `Inputs.past`.
    """

    own: range
    ancestors: tuple[range, ...]

    @property
    def path(self) -> Places:
        """Where in the row each token of the whole sequence sits."""
        return np.concatenate([np.arange(span.start, span.stop) for span in (*self.ancestors, self.own)])


@dataclass(frozen=True)
class Inputs:
    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]
    attention_mask: Tensor | None  # [rows, width], for dense rows
    segments: list[Segment] | None  # one a sequence, for a packed row
    readers: Tensor  # [rows, width] how many sequences have each token; 0 for pads and in a dummy
    predictors: Tensor  # [P] flat positions whose output is needed
    targets: Tensor  # [P] the token that each predicts
    prediction_of: Tensor  # [response tokens] index into P; equal responses share predictions
    # Stretches that earlier passes kept, end to end after the row's own places. Each is read whole.
    past: dict[Hashable, range] = field(default_factory=dict)
    # Stretches of the row that later passes read. Each lies within one segment's `own`.
    kept: dict[Hashable, range] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Inputs":
        """The host does not wait for the device, so it can lay out one pass while the last one runs."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: value.to(device, non_blocking=True) for name, value in tensors.items()}
        return replace(self, **moved)


def upload(numbers: ArrayLike, device: torch.device, dtype: type[np.integer] = np.int64) -> Tensor:
    """The host does not wait for the device."""
    return torch.from_numpy(np.asarray(numbers, dtype=dtype)).to(device, non_blocking=True)


def restore(outputs: Tensor, batch: Batch, numbers: list[int]) -> tuple[list[int], Tensor]:
    """The `[response tokens]` of these sequences, to their rows and an `[n, R]` column. Differentiable."""
    if not numbers:
        raise ValueError("An empty microbatch cannot be restored.")
    rows = {row: index for index, row in enumerate(dict.fromkeys(batch.row_of[number] for number in numbers))}
    spans = [(rows[batch.row_of[number]] * batch.width, batch.places[number]) for number in numbers]
    places = np.concatenate([np.arange(place.start, place.stop) + start for start, place in spans])
    if outputs.shape != places.shape:
        raise ValueError(f"Expected one output a response token, {places.shape}, not {tuple(outputs.shape)}.")
    flat = outputs.new_zeros(len(rows) * batch.width)
    column = flat.scatter(0, upload(places, outputs.device), outputs)
    return list(rows), column.view(len(rows), batch.width)


def check_column(name: str, column: Tensor, batch: Batch) -> None:
    if column.shape not in ((len(batch),), (len(batch), batch.width)):
        wanted = f"[N] or [N, R], here [{len(batch)}] or [{len(batch)}, {batch.width}]"
        raise ValueError(f"Column {name!r} must be {wanted}, not {list(column.shape)}.")
