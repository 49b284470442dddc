"""KTO's estimate of the KL term: each prompt, with a completion that was written for another."""

from itertools import groupby

import numpy as np

from padless.batch import Batch, Sequence


def mismatched(batch: Batch, max_length: int) -> list[Sequence]:
    """Completions move down the batch until they have left their own prompt. One that is too long is cut."""
    sequences = batch.sequences
    prompts = [each.tokens[: each.prompt_length].tobytes() for each in sequences]
    shift = max(len(list(run)) for _, run in groupby(prompts))
    return [
        _joined(sequence, sequences[number - shift], max_length)
        for number, sequence in enumerate(sequences)
        if prompts[number] != prompts[number - shift]
    ]


def _joined(asking: Sequence, replying: Sequence, max_length: int) -> Sequence:
    start, room = asking.prompt_length, max_length - asking.prompt_length
    mask = None if replying.loss_mask is None else replying.loss_mask[:room]
    return Sequence(np.concatenate([asking.tokens[:start], replying.response[:room]]), start, mask)
