"""Turns a microbatch into the model's input tensors, and the model's flat outputs into a padded tensor."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from padless.batch import Batch, Sequence, Tokens
from padless.images.identity import has_images, image_runs
from padless.layout.microbatch import DENSE_LAYOUTS, DUMMY_TOKENS, Microbatch, Positions, Segment, SeqIds


@dataclass(frozen=True)
class ModelInputs:
    """The tensors that the model is fed for one microbatch, and the positions where logits are needed.

    P is the number of next-token predictions to compute. If two responses share their tokens up to and
    including some token, that token is predicted only once.
    """

    input_ids: Tensor  # [rows, width]
    position_ids: Tensor  # [rows, width], or [4, rows, width] with the three axes of multimodal RoPE added
    attention_mask: Tensor | None  # [rows, width], for padded rows only
    segments: list[Segment] | None  # one for each sequence, for a packed row only
    seq_counts: Tensor  # [rows, width] how many sequences contain each token: 0 for padding and in a dummy
    logit_positions: Tensor  # [P] indices into the flattened `input_ids`
    targets: Tensor  # [P] the token id that each of those positions predicts
    output_index: Tensor  # [response tokens] each token's index into the P predictions
    # `(temperature, count)` for each run of those predictions, where None is the model's own temperature.
    temperatures: list[tuple[float | None, int]]
    with_entropy: bool = False  # whether to output the entropy of each prediction too
    # The token spans whose keys and values earlier microbatches cached, by cache key. They are numbered as if
    # they were appended to the packed row.
    read_spans: dict[Hashable, range] = field(default_factory=dict)
    # The token spans of the packed row whose KV later microbatches read, by cache key. None crosses from one
    # sequence's tokens into the next one's.
    write_spans: dict[Hashable, range] = field(default_factory=dict)
    # The negative ids of the image tokens, and their indices in the flattened `input_ids`, which has 0 there.
    image_ids: Tokens | None = None
    image_positions: Tensor | None = None
    image_spans: list[range] = field(default_factory=list)  # each run of consecutive `image_positions`
    image_features: Tensor | None = None  # [image tokens, layers, hidden], which `run_passes` adds

    def to(self, device: torch.device) -> "ModelInputs":
        """Copy the tensors to the device without blocking, so the host can prepare the next microbatch."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: value.to(device, non_blocking=True) for name, value in tensors.items()}
        return replace(self, **moved)


@dataclass(frozen=True)
class Layout:
    """Builds a microbatch's `ModelInputs`, as one padded row per sequence or as a single packed row.

    `name` is the `padding=` mode, one of `LAYOUTS`.
    """

    name: str
    pad_id: int = 0
    pad_left: bool = True  # false for a model that does not honour its attention mask
    # With multimodal RoPE, maps the tokens of a sequence that has images to their `[3, tokens]` positions.
    three_axis_positions: Callable[[Tokens], Positions] | None = None

    def __call__(self, batch: Batch) -> ModelInputs:
        """Return the model's inputs for the entire batch, treated as one microbatch."""
        if not batch.sequences:
            raise ValueError("Cannot build model inputs for a batch that has no sequences.")
        return self.inputs(Microbatch.from_batch(batch, self.name))

    def inputs(self, microbatch: Microbatch) -> ModelInputs:
        """Return the model's inputs for a microbatch.

        Given these inputs, the model outputs one value, such as a log-prob, for each response token that the
        microbatch predicts, in order of sequence id and then of position within the sequence.
        """
        if not microbatch.slices:
            return self._dummy_inputs()
        slice_indices, shape = self.arrange(microbatch)
        input_ids = np.full(shape[0] * shape[1], self.pad_id, dtype=np.int64)
        position_ids, seq_counts = np.zeros_like(input_ids), np.zeros_like(input_ids)
        sequences, predictions = microbatch.batch.sequences, {}
        temperatures = list(
            dict.fromkeys(sequences[seq_id].temperature for seq_id in microbatch.target_positions)
        )
        for part, indices in zip(microbatch.slices, slice_indices):
            tokens = sequences[part.seq_id].tokens
            input_ids[indices] = tokens[part.start : part.stop]
            position_ids[indices] = np.arange(part.start, part.stop)
            seq_counts[indices] += 1
            target_positions = microbatch.target_positions[part.seq_id]
            logit_positions = indices[target_positions - 1 - part.start]
            # A prediction's temperature, position and target are packed into one int64, so that `np.unique`
            # merges equal predictions and sorts them by temperature.
            offset = temperatures.index(sequences[part.seq_id].temperature) * len(input_ids)
            targets = np.maximum(tokens[target_positions], 0)  # an image in a later user turn has no loss
            predictions[part.seq_id] = (offset + logit_positions) << 32 | targets
        ordered = np.concatenate([predictions[seq_id] for seq_id in microbatch.target_positions])
        distinct, output_index = np.unique(ordered, return_inverse=True)
        temperature_ids, logit_positions = np.divmod(distinct >> 32, len(input_ids))
        inputs = ModelInputs(
            input_ids=torch.from_numpy(input_ids).view(shape),
            position_ids=torch.from_numpy(position_ids).view(shape),
            attention_mask=None,
            segments=None,
            seq_counts=torch.from_numpy(seq_counts).view(shape),
            logit_positions=torch.from_numpy(logit_positions),
            targets=torch.from_numpy(distinct & 0xFFFFFFFF),
            output_index=torch.from_numpy(output_index),
            temperatures=list(zip(temperatures, np.bincount(temperature_ids).tolist())),
        )
        if self.three_axis_positions:
            inputs = _add_three_axes(inputs, microbatch, slice_indices, self.three_axis_positions)
        if has_images(input_ids):
            at = np.flatnonzero(input_ids < 0)
            inputs = replace(
                inputs,
                image_ids=input_ids[at],
                image_positions=torch.from_numpy(at),
                image_spans=image_runs(input_ids),
            )
            input_ids[at] = 0  # `inputs.input_ids` is a view of it
        if microbatch.layout in DENSE_LAYOUTS:
            return replace(inputs, attention_mask=inputs.seq_counts)
        return _add_segments(inputs, microbatch)

    def arrange(self, microbatch: Microbatch) -> tuple[list[Positions], tuple[int, int]]:
        """Return each sequence's token indices in the flattened `input_ids`, and the shape of `input_ids`."""
        if microbatch.layout not in DENSE_LAYOUTS:
            return [segment.positions for segment in microbatch.segments.values()], (1, microbatch.num_tokens)
        width = microbatch.num_tokens // len(microbatch.slices)
        indices = [
            row * width + (width - part.stop if self.pad_left else 0) + np.arange(part.stop)
            for row, part in enumerate(microbatch.slices)
        ]
        return indices, (len(indices), width)

    def _dummy_inputs(self) -> ModelInputs:
        """Return a few pad tokens, which a rank without work runs to join FSDP's collectives."""
        tokens = np.full(DUMMY_TOKENS, self.pad_id, dtype=np.int64)
        inputs = self(Batch.of([[Sequence(tokens, prompt_length=1)]]))
        return replace(inputs, seq_counts=torch.zeros_like(inputs.seq_counts))


def _add_three_axes(
    inputs: ModelInputs,
    microbatch: Microbatch,
    indices: list[Positions],
    positions: Callable[[Tokens], Positions],
) -> ModelInputs:
    """Add the axes of multimodal RoPE to `inputs.position_ids`, if any token comes in or after an image.

    `indices` has each slice's indices in the flattened `input_ids`.
    """
    axes = None
    for part, at in zip(microbatch.slices, indices):
        tokens = microbatch.batch.sequences[part.seq_id].tokens[: part.stop]
        if has_images(tokens):
            axes = inputs.position_ids.repeat(4, 1, 1) if axes is None else axes
            own = at[part.new_start - part.start :]  # the others belong to an earlier slice too
            axes.view(4, -1).numpy()[1:, own] = positions(tokens)[:, part.new_start :]
    return inputs if axes is None else replace(inputs, position_ids=axes)


def _add_segments(inputs: ModelInputs, microbatch: Microbatch) -> ModelInputs:
    """Add to `inputs` each sequence's span in the packed `input_ids`, and the prefixes to cache or reuse.

    A prefix is cached by keeping its keys and values for later microbatches.
    """
    read_spans: dict[Hashable, range] = {}
    segments, end = {}, microbatch.num_tokens
    for part, (span, ancestors) in zip(microbatch.slices, microbatch.segments.values()):
        keys = [(prefix, cached) for prefix in part.prefixes for cached in prefix.cached_spans[part.seq_id]]
        for key in keys:
            if key not in read_spans:
                read_spans[key] = range(end, end + len(key[1]))
                end = read_spans[key].stop
        segments[part.seq_id] = Segment(span, (*map(read_spans.__getitem__, keys), *ancestors))
    write_spans: dict[Hashable, range] = {
        (microbatch, span): span for spans in microbatch.cached_spans.values() for span in spans
    }
    ordered = [segments[seq_id] for seq_id in sorted(segments)]
    return replace(inputs, segments=ordered, read_spans=read_spans, write_spans=write_spans)


def upload(values: ArrayLike, device: torch.device, dtype: type[np.integer] = np.int64) -> Tensor:
    """Copy integers from the host to a tensor on the device, without blocking."""
    return torch.from_numpy(np.asarray(values, dtype=dtype)).to(device, non_blocking=True)


def restore_rows(outputs: Tensor, batch: Batch, seq_ids: SeqIds) -> tuple[list[int], Tensor]:
    """Scatter the flat outputs of some sequences into a left-padded `[n, R]` tensor, differentiably.

    `outputs` has one number, such as a log-prob, for each response token of the sequences `seq_ids`. Returns
    the indices of the n batch rows that those sequences belong to, and the tensor. R is `batch.width`, the
    length to which responses are padded.
    """
    if not seq_ids:
        raise ValueError("Cannot arrange outputs into rows, because `seq_ids` is empty.")
    rows = list(dict.fromkeys(batch.seq_rows[seq_id] for seq_id in seq_ids))
    row_starts = {row: index * batch.width for index, row in enumerate(rows)}
    spans = [(row_starts[batch.seq_rows[seq_id]], batch.response_slices[seq_id]) for seq_id in seq_ids]
    indices = np.concatenate([np.arange(span.start, span.stop) + start for start, span in spans])
    if outputs.shape != indices.shape:
        found = tuple(outputs.shape)
        raise ValueError(f"Expected one output per response token, so shape {indices.shape}, not {found}.")
    flat = outputs.new_zeros(len(rows) * batch.width)
    column = flat.scatter(0, upload(indices, outputs.device), outputs)
    return rows, column.view(len(rows), batch.width)


def check_column(name: str, column: Tensor, batch: Batch) -> None:
    """Raise `ValueError` unless a tensor for the loss has one entry per sample or per response token.

    Its shape must be `[len(batch)]` or `[len(batch), batch.width]`.
    """
    if column.shape not in ((len(batch),), (len(batch), batch.width)):
        wanted = f"[N] or [N, R], here [{len(batch)}] or [{len(batch)}, {batch.width}]"
        raise ValueError(f"The tensor {name!r} must have shape {wanted}, not {list(column.shape)}.")
