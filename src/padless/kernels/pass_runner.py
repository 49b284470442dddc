"""Runs one rank's passes, and keeps what later ones read of the held ones."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from padless.kernels.prefix_cache import CachedTensor, PrefixStore
from padless.layout.inputs import Layout, ModelInputs
from padless.layout.microbatch import Microbatch, SeqIds
from padless.layout.passes import Pass

if TYPE_CHECKING:
    from padless.model.heads import OutputFn

OutputFnFactory = Callable[
    [Microbatch, ModelInputs], "OutputFn"
]  # for each pass, given its inputs on the host


def run_passes(
    model: nn.Module,
    layout: Layout,
    passes: Iterable[Pass],
    device: torch.device,
    readouts: OutputFnFactory | None = None,
) -> Iterator[tuple[SeqIds, Tensor]]:
    """Whole sequences, with one output a response token. In an update, run backward before asking for more.

    That is all a caller sees: held microbatches and dummies run, backward too, in between.
    """
    store = PrefixStore()
    held: dict[Microbatch, dict[int, CachedTensor]] = {}  # each sequence's outputs
    for microbatch, backward, frees in passes:
        inputs = layout.inputs(microbatch)
        with torch.set_grad_enabled(backward):
            outputs = model(inputs.to(device), store, *[readouts(microbatch, inputs)] if readouts else [])
        if microbatch.loss_seqs:
            yield list(microbatch.loss_seqs), _whole_sequences(microbatch, outputs, held)
        elif backward:
            gradients = [kept.gradient for kept in held.get(microbatch, {}).values()]
            outputs.backward(torch.cat(gradients) if gradients else torch.zeros_like(outputs))
        elif microbatch.slices:
            held[microbatch] = {
                n: CachedTensor(own) for n, own in _by_sequence(microbatch, outputs).items() if len(own)
            }
        del outputs  # its graph holds on to all that it read
        for done in frees:
            del held[done]
            for span in {span for spans in done.cached_spans.values() for span in spans}:
                del store[done, span]


def _by_sequence(microbatch: Microbatch, outputs: Tensor) -> dict[int, Tensor]:
    return dict(
        zip(microbatch.target_positions, outputs.split(list(map(len, microbatch.target_positions.values()))))
    )


def _whole_sequences(
    microbatch: Microbatch, outputs: Tensor, held: dict[Microbatch, dict[int, CachedTensor]]
) -> Tensor:
    if not any(microbatch.loss_seqs.values()):
        return outputs
    # If all its sequences are wholly held, the pass is a dummy, which must still run backward with its peers.
    own, pieces = _by_sequence(microbatch, outputs) if microbatch.slices else {}, [outputs[:0]]
    for number, earlier in microbatch.loss_seqs.items():
        pieces += [held[each][number].tensor for each in earlier if number in held[each]]
        pieces += [own[number]] if number in own else []
    return torch.cat(pieces)
