"""A hybrid model's convolutions and scans in a prefill and in a decode step, on the slots of `states.py`."""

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
    """One token for each of the first slots, whose states change in place."""

    states: StateCache
    # [rows]: whose output each takes. A row that pads a graph writes the first's keys, so must equal it.
    sources: Tensor | None
    moving: Tensor | None  # [rows]: the others' states stay as they are, and their outputs are of no use

    def __call__(self, slot: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        inputs = tuple(tensor.transpose(0, 1) for tensor in inputs)  # [rows, 1, ...]
        state, before = self.states.layers[slot][: len(inputs[0])], None
        if self.moving is not None:
            moving = self.moving[:, None, None]
            if isinstance(recurrence, Convolution):
                before = state.clone()
            else:  # a scan's state is too large to copy
                inputs = tuple(x * moving if n in recurrence.gates else x for n, x in enumerate(inputs))

        if state.is_cpu:
            output = cpu_step(recurrence, inputs, state)
        else:
            output, after = recurrence.step(inputs, state)
            if after is not state:
                state.copy_(after)
        if before is not None:
            state.copy_(state.where(moving, before))
        return (output if self.sources is None else output.index_select(0, self.sources)).transpose(0, 1)


def prefill_recurrence(
    prefills: list[PrefillChunk], states: StateCache, device: torch.device
) -> SegmentRecurrence:
    """The trainer's own, on the row of the new tokens. The slots end up as if the prefills had run in turn.

    A state goes by a stretch of tokens that it follows: one of the row, or past its end for a slot's state
    from before the pass, or an empty one at a sequence's start.
    """
    width = sum(len(prefill.tokens) for prefill in prefills)
    past: dict[Hashable, range] = {}  # by slot
    written: dict[int, range] = {}  # likewise
    segments = []
    for (_, _, tokens, source, targets), stop in zip(prefills, accumulate(len(p.tokens) for p in prefills)):
        place = width + len(past)
        state = range(0) if source is None else written.get(source)
        if state is None:
            state = past.setdefault(source, range(place, place + 1))
        if tokens:
            segments.append(Segment(range(stop - len(tokens), stop), (state,) if state else ()))
            state = segments[-1].span
        written |= dict.fromkeys(targets, state)

    kept: dict[Hashable, range] = {state: state for state in written.values() if 0 < state.stop <= width}
    number_of = {state: number for number, state in enumerate([range(0), *past.values(), *kept.values()])}
    targets, numbers = upload([list(written), [number_of[state] for state in written.values()]], device)
    return SegmentRecurrence(segments, device, _Slots(past, kept, states=states, written=(targets, numbers)))


@dataclass(frozen=True, kw_only=True)
class _Slots(PrefixCache):
    states: StateCache
    written: tuple[
        Tensor, Tensor
    ]  # the slots, and for each which of: zeros, those of `past`, those of `kept`

    def read(self, slot: StateKey, trained: bool) -> list[Tensor]:
        return [self.states.layers[slot][cast(int, source)] for source in self.read_spans]

    def write(self, slot: StateKey, tensors: Iterable[Tensor], output: Tensor) -> Tensor:
        layer, (targets, numbers) = self.states.layers[slot], self.written
        states = torch.stack([torch.zeros_like(layer[0]), *self.read(slot, False), *tensors])
        layer.index_copy_(0, targets, states.index_select(0, numbers))
        return output


# MERGED: One token of each recurrence on a CPU, with the state changed in place.
# MERGED: Transformers' own steps make several tensors of a state's size, and `conv1d` is slow on so few tokens.


def cpu_step(recurrence: Recurrence, inputs: RecurrenceInputs, state: Tensor) -> Tensor:
    """The inputs and the output are `[rows, 1, ...]`."""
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
    # One read serves the query and the key: what this token adds to the output is worked out apart.
    recalled, predicted = (both @ state.mul_(decay.exp()[..., None, None])).unbind(2)
    change = (value - predicted).mul_(beta[..., None])
    state.addcmul_(key[..., None], change[:, :, None])
    return torch.addcmul(recalled, (query * key).sum(-1, keepdim=True), change).mul_(key.shape[2] ** -0.5)


def _mamba2(scan: Mamba2Scan, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """`x` and the output are `[rows, heads, dim]`, and `B` and `C` `[rows, groups, state size]`."""
    state.mul_((dt * scan.A).exp()[..., None, None])
    by_group = state.view(*B.shape[:2], -1, B.shape[2])
    by_group.addcmul_((x * dt[..., None]).reshape(*B.shape[:2], -1, 1), B[:, :, None])
    return (C[:, :, None] @ by_group.mT).view(x.shape).addcmul_(x, scan.D[:, None])
