"""The layouts: where each token of a microbatch sits, once its members are final."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch

from padless.batch import Batch, Sequence
from padless.layout.inputs import Inputs, Places, Segment
from padless.layout.microbatch import DENSE_LAYOUTS, DUMMY_TOKENS, Microbatch


@dataclass(frozen=True)
class Layout:
    name: str
    pad_id: int = 0
    pad_left: bool = True  # false for a model that does not honour its attention mask

    def __call__(self, batch: Batch) -> Inputs:
        """The whole batch as one microbatch."""
        if not batch.sequences:
            raise ValueError("An empty microbatch cannot be laid out.")
        return self.inputs(Microbatch.of(batch, self.name))

    def inputs(self, microbatch: Microbatch) -> Inputs:
        """The outputs will be those of `microbatch.predicted`, in its order."""
        if not microbatch.parts:
            return self._dummy()
        paths, shape = self.arrange(microbatch)
        ids = np.full(shape[0] * shape[1], self.pad_id, dtype=np.int64)
        positions, readers, wanted = np.zeros_like(ids), np.zeros_like(ids), {}
        for part, path in zip(microbatch.parts, paths):
            tokens, predicted = (
                microbatch.batch.sequences[part.number].tokens,
                microbatch.predicted[part.number],
            )
            ids[path], positions[path] = tokens[part.start : part.stop], np.arange(part.start, part.stop)
            readers[path] += 1
            wanted[part.number] = path[predicted - 1 - part.start] << 32 | tokens[predicted]
        in_order = np.concatenate([wanted[number] for number in microbatch.predicted])
        predictions, prediction_of = np.unique(in_order, return_inverse=True)
        inputs = Inputs(
            input_ids=torch.from_numpy(ids).view(shape),
            position_ids=torch.from_numpy(positions).view(shape),
            attention_mask=None,
            segments=None,
            readers=torch.from_numpy(readers).view(shape),
            predictors=torch.from_numpy(predictions >> 32),
            targets=torch.from_numpy(predictions & 0xFFFFFFFF),
            prediction_of=torch.from_numpy(prediction_of),
        )
        if microbatch.layout in DENSE_LAYOUTS:
            return replace(inputs, attention_mask=inputs.readers)
        return _with_segments(inputs, microbatch)

    def arrange(self, microbatch: Microbatch) -> tuple[list[Places], tuple[int, int]]:
        """Each part's flat positions, and the shape that they lie in."""
        if microbatch.layout not in DENSE_LAYOUTS:
            return [segment.path for segment in microbatch.segments.values()], (1, microbatch.positions)
        width = microbatch.positions // len(microbatch.parts)
        paths = [
            row * width + (width - part.stop if self.pad_left else 0) + np.arange(part.stop)
            for row, part in enumerate(microbatch.parts)
        ]
        return paths, (len(paths), width)

    def _dummy(self) -> Inputs:
        """Keeps a rank that has run out of work in step with its peers."""
        tokens = np.full(DUMMY_TOKENS, self.pad_id, dtype=np.int32)
        inputs = self(Batch.of([[Sequence(tokens, prompt_length=1)]]))
        return replace(inputs, readers=torch.zeros_like(inputs.readers))


def _with_segments(inputs: Inputs, microbatch: Microbatch) -> Inputs:
    past: dict[Hashable, range] = {}
    segments, end = {}, microbatch.positions
    for part, (own, ancestors) in zip(microbatch.parts, microbatch.segments.values()):
        stretches = [(held, span) for held in part.earlier for span in held.stretches[part.number]]
        for stretch in stretches:
            if stretch not in past:
                past[stretch] = range(end, end := end + len(stretch[1]))
        segments[part.number] = Segment(own, (*map(past.__getitem__, stretches), *ancestors))
    kept: dict[Hashable, range] = {
        (microbatch, span): span for spans in microbatch.stretches.values() for span in spans
    }
    return replace(inputs, segments=[segments[n] for n in sorted(segments)], past=past, kept=kept)
