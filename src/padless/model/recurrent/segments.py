"""Convolutions and scans over a packed row: a token follows its ancestors, not its neighbour."""

from functools import cached_property, partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.layout.inputs import Segment, upload
from padless.model.carry import Carry, Slot
from padless.model.recurrent.recurrences import Convolution, Recurrence, Scan, Tokens
from padless.model.recurrent.schedule import START, Run, calls_of, padded, runs_of, with_histories

# Tokens of padding that cost as much as one more call of a scan.
CALL_COST = {"cpu": 24, "cuda": 1024}
SHORT_RUN = 16  # tokens, which in all of a block take about the memory of what a scan keeps of one state


class SegmentRecurrence:
    """The `Recurrer` of one pass.

    `carry` gives the state after each stretch of its `past`, and takes that after each of its `kept`. Such a
    state is one sequence's, with no batch dimension.
    """

    def __init__(self, segments: list[Segment], device: torch.device, carry: Carry | None = None) -> None:
        self.carry, self.device = carry or Carry(), device
        self.segments = sorted((s for s in segments if s.own), key=lambda segment: segment.own.start)
        self.width = self.segments[-1].own.stop
        self.ends = [stretch[-1] for stretch in self.carry.kept.values()]
        self._histories: dict[int, list[Tensor]] = {}  # by reach

    def __call__(self, slot: Slot, recurrence: Recurrence, inputs: Tokens) -> Tensor:
        past = self.carry.read(slot, trained=any(tensor.requires_grad for tensor in inputs))
        if isinstance(recurrence, Convolution):
            output, kept = self._convolve(recurrence, inputs[0].squeeze(0), past)
        else:
            output, kept = self._scan(recurrence, inputs, past)
        return self.carry.keep(slot, kept, output[None])

    def _convolve(self, convolution: Convolution, row: Tensor, past: list[Tensor]) -> tuple[Tensor, Tokens]:
        """One call. What it makes of the predecessors that stand before each segment is dropped."""
        reach = convolution.reach
        if reach not in self._histories:
            sources, outputs = with_histories(self.segments, self.carry.past.values(), self.width, reach)
            last = outputs[self.ends, None] + range(1 - reach, 1)
            self._histories[reach] = [
                upload(each, self.device) for each in (sources, outputs, last.flatten())
            ]
        read, own, kept = self._histories[reach]
        joined = torch.cat([row, row.new_zeros(reach, row.shape[1]), *past]).index_select(0, read)
        states = (
            joined.index_select(0, kept).unflatten(0, (len(self.ends), reach)).unbind() if self.ends else ()
        )
        return convolution.over(joined[None]).squeeze(0).index_select(0, own), states

    def _scan(self, scan: Scan, inputs: Tokens, past: list[Tensor]) -> tuple[Tensor, Tokens]:
        read, padding, own = self._scan_places
        # One gather and one split for all calls: the backward of each slice would fill a whole row.
        gathered = [tensor.squeeze(0).index_select(0, read) for tensor in inputs]
        for gate in scan.gates:
            gathered[gate] = gathered[gate].index_fill(0, padding, 0)
        sizes = [len(call) * call[0].length for call in self._calls]
        states = {stretch[-1]: state for stretch, state in zip(self.carry.past.values(), past)}
        states[START] = torch.zeros((), device=self.device).expand(scan.state_shape(inputs))
        outputs = []
        for call, *tokens in zip(self._calls, *(tensor.split(sizes) for tensor in gathered)):
            scanning = partial(_scan_call, scan, call, [states[run.origin] for run in call])
            # Backward would keep several states a run, which for short runs outweigh their tokens.
            if torch.is_grad_enabled() and sum(len(run.own) for run in call) < SHORT_RUN * (len(call) - 1):
                scanning = partial(checkpoint, scanning, use_reentrant=False, preserve_rng_state=False)
            output, after = scanning(*tokens)
            outputs.append(output)
            states |= {run.own[-1]: state for run, state in zip(call, after) if run.own[-1] in self._read}
        return torch.cat(outputs).index_select(0, own), tuple(states[end] for end in self.ends)

    @cached_property
    def _calls(self) -> list[list[Run]]:
        call_cost = CALL_COST["cpu" if self.device.type == "cpu" else "cuda"]
        return list(calls_of(runs_of(self.segments, self.ends), call_cost))

    @cached_property
    def _read(self) -> set[int]:
        """The places whose states are needed."""
        return {run.origin for call in self._calls for run in call} | set(self.ends)

    @cached_property
    def _scan_places(self) -> list[Tensor]:
        return [upload(each, self.device) for each in padded(self._calls, self.width)]


def _scan_call(scan: Scan, call: list[Run], states: list[Tensor], *tokens: Tensor) -> tuple[Tensor, Tensor]:
    """`tokens` and the output are the runs end to end, each padded to the first's length."""
    before = torch.stack(states) if any(run.origin != START for run in call) else None
    output, after = scan(tuple(tensor.unflatten(0, (len(call), -1)) for tensor in tokens), before)
    return output.flatten(0, 1), after
