"""What the model is fed for one microbatch, and the way back to `[n, R]` columns."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.layout.microbatch import DENSE_LAYOUTS, DUMMY_TOKENS, Microbatch, Positions, Segment


@dataclass(frozen=True)
class ModelInputs:
    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width]
    attention_mask: Tensor | None  # [rows, width], for dense rows
    segments: list[Segment] | None  # one a sequence, for a packed row
    seq_counts: Tensor  # [rows, width] how many sequences have each token; 0 for pads and in a dummy
    logit_positions: Tensor  # [P] flat positions whose output is needed
    targets: Tensor  # [P] the token that each predicts
    output_index: Tensor  # [response tokens] index into P; equal responses share predictions
    # Stretches that earlier passes kept, end to end after the row's own places. Each is read whole.
    read_spans: dict[Hashable, range] = field(default_factory=dict)
    # Stretches of the row that later passes read. Each lies within one segment's `own`.
    write_spans: dict[Hashable, range] = field(default_factory=dict)

    def to(self, device: torch.device) -> "ModelInputs":
        """The host does not wait for the device, so it can lay out one pass while the last one runs."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: value.to(device, non_blocking=True) for name, value in tensors.items()}
        return replace(self, **moved)


def upload(numbers: ArrayLike, device: torch.device, dtype: type[np.integer] = np.int64) -> Tensor:
    """The host does not wait for the device."""
    return torch.from_numpy(np.asarray(numbers, dtype=dtype)).to(device, non_blocking=True)


def restore_rows(outputs: Tensor, batch: Batch, numbers: list[int]) -> tuple[list[int], Tensor]:
    """The `[response tokens]` of these sequences, to their rows and an `[n, R]` column. Differentiable."""
    if not numbers:
        raise ValueError("An empty microbatch cannot be restored.")
    rows = {
        row: index for index, row in enumerate(dict.fromkeys(batch.seq_rows[number] for number in numbers))
    }
    spans = [
        (rows[batch.seq_rows[number]] * batch.width, batch.response_slices[number]) for number in numbers
    ]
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


# MERGED: The layouts: where each token of a microbatch sits, once its members are final.


@dataclass(frozen=True)
class Layout:
    name: str
    pad_id: int = 0
    pad_left: bool = True  # false for a model that does not honour its attention mask

    def __call__(self, batch: Batch) -> ModelInputs:
        """The whole batch as one microbatch."""
        if not batch.sequences:
            raise ValueError("An empty microbatch cannot be laid out.")
        return self.inputs(Microbatch.from_batch(batch, self.name))

    def inputs(self, microbatch: Microbatch) -> ModelInputs:
        """The outputs will be those of `microbatch.target_positions`, in its order."""
        if not microbatch.slices:
            return self._dummy()
        paths, shape = self.arrange(microbatch)
        ids = np.full(shape[0] * shape[1], self.pad_id, dtype=np.int64)
        positions, readers, wanted = np.zeros_like(ids), np.zeros_like(ids), {}
        for part, path in zip(microbatch.slices, paths):
            tokens, predicted = (
                microbatch.batch.sequences[part.seq_id].tokens,
                microbatch.target_positions[part.seq_id],
            )
            ids[path], positions[path] = tokens[part.start : part.stop], np.arange(part.start, part.stop)
            readers[path] += 1
            wanted[part.seq_id] = path[predicted - 1 - part.start] << 32 | tokens[predicted]
        in_order = np.concatenate([wanted[number] for number in microbatch.target_positions])
        predictions, output_index = np.unique(in_order, return_inverse=True)
        inputs = ModelInputs(
            input_ids=torch.from_numpy(ids).view(shape),
            position_ids=torch.from_numpy(positions).view(shape),
            attention_mask=None,
            segments=None,
            seq_counts=torch.from_numpy(readers).view(shape),
            logit_positions=torch.from_numpy(predictions >> 32),
            targets=torch.from_numpy(predictions & 0xFFFFFFFF),
            output_index=torch.from_numpy(output_index),
        )
        if microbatch.layout in DENSE_LAYOUTS:
            return replace(inputs, attention_mask=inputs.seq_counts)
        return _with_segments(inputs, microbatch)

    def arrange(self, microbatch: Microbatch) -> tuple[list[Positions], tuple[int, int]]:
        """Each part's flat positions, and the shape that they lie in."""
        if microbatch.layout not in DENSE_LAYOUTS:
            return [segment.positions for segment in microbatch.segments.values()], (1, microbatch.num_tokens)
        width = microbatch.num_tokens // len(microbatch.slices)
        paths = [
            row * width + (width - part.stop if self.pad_left else 0) + np.arange(part.stop)
            for row, part in enumerate(microbatch.slices)
        ]
        return paths, (len(paths), width)

    def _dummy(self) -> ModelInputs:
        """Keeps a rank that has run out of work in step with its peers."""
        tokens = np.full(DUMMY_TOKENS, self.pad_id, dtype=np.int32)
        inputs = self(Batch.of([[Sequence(tokens, prompt_length=1)]]))
        return replace(inputs, seq_counts=torch.zeros_like(inputs.seq_counts))


def _with_segments(inputs: ModelInputs, microbatch: Microbatch) -> ModelInputs:
    past: dict[Hashable, range] = {}
    segments, end = {}, microbatch.num_tokens
    for part, (own, ancestors) in zip(microbatch.slices, microbatch.segments.values()):
        stretches = [(held, span) for held in part.prefixes for span in held.cached_spans[part.seq_id]]
        for stretch in stretches:
            if stretch not in past:
                past[stretch] = range(end, end := end + len(stretch[1]))
        segments[part.seq_id] = Segment(own, (*map(past.__getitem__, stretches), *ancestors))
    kept: dict[Hashable, range] = {
        (microbatch, span): span for spans in microbatch.cached_spans.values() for span in spans
    }
    return replace(
        inputs, segments=[segments[n] for n in sorted(segments)], read_spans=past, write_spans=kept
    )
