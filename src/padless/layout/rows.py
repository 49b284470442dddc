"""The layouts: where each token of a microbatch sits, once its members are final."""

from dataclasses import dataclass

import numpy as np

from padless.batch import Batch, Sequence
from padless.layout.inputs import Inputs, Places, Segment
from padless.layout.plan import DENSE_LAYOUTS, DUMMY_TOKENS
from padless.layout.prefixes import Prefixes


@dataclass(frozen=True)
class Layout:
    name: str
    pad_id: int = 0
    pad_left: bool = True  # false for a model that does not honour its attention mask

    def __call__(self, batch: Batch) -> Inputs:
        paths, shape, segments = self.arrange(batch)
        return Inputs.of(batch, paths, shape, self.pad_id, segments)

    def arrange(self, batch: Batch) -> tuple[list[Places], tuple[int, int], list[Segment] | None]:
        """Each sequence's flat positions, the shape that they lie in, and a packed row's segments."""
        if not batch.sequences:
            raise ValueError("An empty microbatch cannot be laid out.")
        if self.name not in DENSE_LAYOUTS:
            segments = segments_of(batch, share=self.name == "shared_prefix")
            width = max(segment.own.stop for segment in segments)
            return [segment.path for segment in segments], (1, width), segments
        lengths = [len(sequence.tokens) for sequence in batch.sequences]
        width = batch.longest if self.name == "global" else max(lengths)
        paths = [
            row * width + (width - length if self.pad_left else 0) + np.arange(length)
            for row, length in enumerate(lengths)
        ]
        return paths, (len(lengths), width), None

    def dummy(self) -> Inputs:
        """Keeps a rank that has run out of work in step with its peers."""
        tokens = np.full(DUMMY_TOKENS, self.pad_id, dtype=np.int32)
        return self(Batch.of([[Sequence(tokens, prompt_length=1)]]))


def segments_of(batch: Batch, share: bool) -> list[Segment]:
    """One segment a sequence, holding the tokens that no sequence before it in the row has laid down."""
    tokens = [sequence.tokens for sequence in batch.sequences]
    numbers = range(len(tokens))
    walk = Prefixes(tokens).walk(numbers) if share else ((number, 0) for number in numbers)
    segments: dict[int, Segment] = {}
    before = Segment(range(0), ())
    for number, shared in walk:
        ancestors, missing = [], shared
        for span in (*before.ancestors, before.own):
            if taken := span[:missing]:
                ancestors.append(taken)
                missing -= len(taken)
        own = range(before.own.stop, before.own.stop + len(tokens[number]) - shared)
        segments[number] = before = Segment(own, tuple(ancestors))
    return [segments[number] for number in numbers]
