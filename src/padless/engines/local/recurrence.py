"""Runs a hybrid model's convolutions and scans in prefill and decode, on the states in a `StateCache`."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from padless.engines.local.prefill import PrefillChunk
from padless.engines.local.state_cache import StateCache
from padless.kernels.prefix_cache import PrefixCache, StateKey
from padless.kernels.recurrent.recurrences import (
    Convolution,
    DeltaRule,
    Mamba2Scan,
    Recurrence,
    RecurrenceInputs,
)
from padless.kernels.recurrent.segment_recurrence import SegmentRecurrence
from padless.layout.inputs import upload
from padless.layout.microbatch import Segment


@dataclass(frozen=True)
class StepRecurrence:
    """Advances each row's recurrent state by one token, in place. Row `n` uses state slot `n`."""

    states: StateCache
    # [rows]: the row whose output each row takes. A CUDA graph's padding rows write to the first row's
    # KV-cache slot, so they must compute the same keys and values.
    sources: Tensor | None
    active: Tensor | None  # [rows], bool: an inactive row's state is unchanged, and its output is junk

    def __call__(self, slot: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        """Run one layer's recurrence. The inputs and the output are `[1, rows, ...]`."""
        inputs = tuple(tensor.transpose(0, 1) for tensor in inputs)  # [rows, 1, ...]
        state, before = self.states.layers[slot][: len(inputs[0])], None
        if self.active is not None:
            active = self.active[:, None, None]
            if isinstance(recurrence, Convolution):
                before = state.clone()
            else:  # a scan's state is too large to copy
                inputs = tuple(x * active if n in recurrence.gates else x for n, x in enumerate(inputs))

        if state.is_cpu:
            output = _cpu_step(recurrence, inputs, state)
        else:
            output, after = recurrence.step(inputs, state)
            if after is not state:
                state.copy_(after)
        if before is not None:
            state.copy_(state.where(active, before))
        return (output if self.sources is None else output.index_select(0, self.sources)).transpose(0, 1)


def prefill_recurrence(
    chunks: list[PrefillChunk], states: StateCache, device: torch.device
) -> SegmentRecurrence:
    """Return the training recurrence for a prefill pass, set up to read and write the state cache.

    The slots end up as if the chunks had run one after another. `SegmentRecurrence` identifies a state by the
    span of tokens that precedes it. That is a span of the packed row, a made-up span past the row's end for a
    state from before this pass, or an empty span for a sequence's start.
    """
    width = sum(len(chunk.tokens) for chunk in chunks)
    read_spans: dict[Hashable, range] = {}  # by slot: states from before this pass
    written: dict[int, range] = {}  # by slot: states that this pass leaves there
    segments = []
    for (_, _, tokens, source, targets), stop in zip(chunks, accumulate(len(p.tokens) for p in chunks)):
        offset = width + len(read_spans)
        state = range(0) if source is None else written.get(source)
        if state is None:
            state = read_spans.setdefault(source, range(offset, offset + 1))
        if tokens:
            segments.append(Segment(range(stop - len(tokens), stop), (state,) if state else ()))
            state = segments[-1].span
        written |= dict.fromkeys(targets, state)

    write_spans: dict[Hashable, range] = {
        state: state for state in written.values() if 0 < state.stop <= width
    }
    index_by_span = {
        state: number for number, state in enumerate([range(0), *read_spans.values(), *write_spans.values()])
    }
    targets, indices = upload([list(written), [index_by_span[state] for state in written.values()]], device)
    return SegmentRecurrence(
        segments, device, _StateSlots(read_spans, write_spans, states=states, written=(targets, indices))
    )


@dataclass(frozen=True, kw_only=True)
class _StateSlots(PrefixCache):
    """Presents the slots of a `StateCache` as the prefix cache that `SegmentRecurrence` expects."""

    states: StateCache
    # The slots to write, and for each an index into: the zero state, `read_spans`, then `write_spans`.
    written: tuple[Tensor, Tensor]

    def read(self, key: StateKey, trained: bool) -> list[Tensor]:
        return [self.states.layers[key][cast(int, source)] for source in self.read_spans]

    def write(self, key: StateKey, tensors: Iterable[Tensor], output: Tensor) -> Tensor:
        layer, (targets, indices) = self.states.layers[key], self.written
        states = torch.stack([torch.zeros_like(layer[0]), *self.read(key, False), *tensors])
        layer.index_copy_(0, targets, states.index_select(0, indices))
        return output


def _cpu_step(recurrence: Recurrence, inputs: RecurrenceInputs, state: Tensor) -> Tensor:
    """Advance a recurrence by one token on a CPU, in place. Inputs and output are `[rows, 1, ...]`.

    transformers' own steps allocate several tensors of the state's size, and `conv1d` is slow on so few
    tokens.
    """
    tokens = [tensor[:, 0].float() for tensor in inputs]
    if isinstance(recurrence, Convolution):
        output = _convolve(recurrence, state, *tokens)
    elif isinstance(recurrence, DeltaRule):
        output = _delta_rule(recurrence, state, *tokens)
    else:
        output = _mamba2(recurrence, state, *tokens)
    return output[:, None].to(inputs[0].dtype)


def _convolve(convolution: Convolution, state: Tensor, token: Tensor) -> Tensor:  # [rows, channels]
    window = torch.cat([state, token[:, None]], dim=1)
    state.copy_(window[:, 1:])
    output = (window * convolution.weight.T.contiguous()).sum(1)
    if convolution.bias is not None:
        output += convolution.bias
    return _activation(convolution.activation)(output) if convolution.activation else output


@cache
def _activation(name: str) -> Callable[[Tensor], Tensor]:
    from transformers.activations import ACT2FN  # slow to import, and a dry run needs none of it

    return ACT2FN[name]  # each look-up builds a module


def _delta_rule(
    rule: DeltaRule, state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:  # [rows, heads, value dim]
    both = torch.stack([query, key], dim=2)  # [rows, key heads, 2, key dim]
    if rule.normalizes:
        both *= both.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
    both = both.repeat_interleave(value.shape[1] // key.shape[1], dim=1)
    query, key = both.unbind(2)
    # One read of the state serves both query and key. This token's own contribution is added separately.
    recalled, predicted = (both @ state.mul_(decay.exp()[..., None, None])).unbind(2)
    change = (value - predicted).mul_(beta[..., None])
    state.addcmul_(key[..., None], change[:, :, None])
    return torch.addcmul(recalled, (query * key).sum(-1, keepdim=True), change).mul_(key.shape[2] ** -0.5)


def _mamba2(scan: Mamba2Scan, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Take one Mamba-2 step and return `[rows, heads, dim]`, the shape of `x`.

    `B` and `C` are `[rows, groups, state size]`.
    """
    state.mul_((dt * scan.A).exp()[..., None, None])
    by_group = state.view(*B.shape[:2], -1, B.shape[2])
    by_group.addcmul_((x * dt[..., None]).reshape(*B.shape[:2], -1, 1), B[:, :, None])
    return (C[:, :, None] @ by_group.mT).view(x.shape).addcmul_(x, scan.D[:, None])
