"""Runs one rank's planned microbatches through the model.

When a microbatch computes a prefix, the prefix's keys and values are kept for later microbatches to attend
to.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from padless.batch import Tokens
from padless.kernels.prefix_cache import CachedTensor, PrefixStore
from padless.layout.inputs import Layout, ModelInputs
from padless.layout.microbatch import Microbatch, SeqIds
from padless.layout.schedule import Pass

# Given a microbatch and its inputs on the CPU, returns the function that computes the model's per-token
# outputs in place of log-probs, such as a divergence from a teacher.
OutputFnFactory = Callable[[Microbatch, ModelInputs], Callable[..., Tensor]]
_CachedOutputs = dict[Microbatch, dict[int, CachedTensor]]  # of each prefix microbatch, by sequence id


def run_passes(
    model: nn.Module,
    layout: Layout,
    passes: Iterable[Pass],
    device: torch.device,
    output_fns: OutputFnFactory | None = None,
    with_entropy: bool = False,
    image_features: Callable[[Tokens], Tensor] | None = None,
) -> Iterator[tuple[SeqIds, Tensor]]:
    """Run the model on each of a rank's microbatches, and yield sequence ids with their per-token outputs.

    A long sequence may span several microbatches, and is yielded after the last of them. The outputs are one
    flat tensor with a number, such as a log-prob, for each response token. `with_entropy` makes them
    `[tokens, 2]`, with the entropy second. In training, the caller must backpropagate through them before it
    advances this generator.

    Nothing is yielded for a microbatch that only computes a prefix's keys and values for later microbatches,
    or that only keeps an idle rank in step with FSDP. This function runs the backward pass of such
    microbatches itself.
    """
    store = PrefixStore()
    cached_outputs: _CachedOutputs = {}
    for microbatch, backward, frees in passes:
        inputs = replace(layout.inputs(microbatch), with_entropy=with_entropy)
        with torch.set_grad_enabled(backward):
            if inputs.image_ids is not None and image_features:
                inputs = replace(inputs, image_features=image_features(inputs.image_ids))
            if output_fns:
                outputs = model(inputs.to(device), store, output_fns(microbatch, inputs))
            else:
                outputs = model(inputs.to(device), store)
        if microbatch.loss_seqs:
            yield list(microbatch.loss_seqs), _join_outputs(microbatch, outputs, cached_outputs)
        elif backward:
            grads = [cached.grad for cached in cached_outputs.get(microbatch, {}).values()]
            outputs.backward(torch.cat(grads) if grads else torch.zeros_like(outputs))
        elif microbatch.slices:
            cached_outputs[microbatch] = {
                seq_id: CachedTensor(values)
                for seq_id, values in _split_by_sequence(microbatch, outputs).items()
                if len(values)
            }
        del outputs  # its graph would keep the cached prefixes that it read alive
        for prefix in frees:
            del cached_outputs[prefix]
            for span in {span for spans in prefix.cached_spans.values() for span in spans}:
                del store[prefix, span]


def _split_by_sequence(microbatch: Microbatch, outputs: Tensor) -> dict[int, Tensor]:
    lengths = [len(positions) for positions in microbatch.target_positions.values()]
    return dict(zip(microbatch.target_positions, outputs.split(lengths)))


def _join_outputs(microbatch: Microbatch, outputs: Tensor, cached_outputs: _CachedOutputs) -> Tensor:
    """Concatenate the per-token outputs of the sequences whose loss is computed after this microbatch.

    A long sequence may span several microbatches. That sequence's outputs from earlier microbatches
    (`cached_outputs`) come first, followed by its part of `outputs`.
    """
    if not any(microbatch.loss_seqs.values()):
        return outputs
    current = _split_by_sequence(microbatch, outputs) if microbatch.slices else {}
    # If all the sequences were cached in full, the model ran on dummy tokens. The empty slice keeps that call
    # in the autograd graph, so that this rank still runs backward with the other ranks.
    pieces = [outputs[:0]]
    for seq_id, prefixes in microbatch.loss_seqs.items():
        for prefix in prefixes:
            if seq_id in cached_outputs[prefix]:
                pieces.append(cached_outputs[prefix][seq_id].tensor)
        if seq_id in current:
            pieces.append(current[seq_id])
    return torch.cat(pieces)
