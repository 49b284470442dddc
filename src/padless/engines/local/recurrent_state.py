"""Caches and advances the states of recurrent layers (convolutions, Mamba-2, DeltaNet) during generation.

Unlike keys and values, a recurrent state cannot be rewound to an earlier token. So copies of it, called
snapshots, are saved where prompts diverge or end. A new request starts from the latest snapshot within its
cached prefix, and recomputes the tokens after that.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from padless.engines.interface import Workload
from padless.engines.local.block_manager import BlockTable, KVCacheBlock
from padless.engines.local.prefill import PrefillChunk
from padless.kernels.prefix_cache import PrefixCache, StateKey
from padless.kernels.recurrent.recurrences import (
    Convolution,
    DeltaRule,
    Mamba2Scan,
    Recurrence,
    RecurrenceInputs,
    RecurrentLayer,
)
from padless.kernels.recurrent.segment_recurrence import SegmentRecurrence
from padless.layout.inputs import upload
from padless.layout.microbatch import Segment

MIN_SNAPSHOTS = 2  # for a prefix that groups share, and for one group's prompt


def bytes_per_slot(layers: Iterable[RecurrentLayer], dtype: torch.dtype) -> int:
    """Return the bytes needed to store one sequence's state in all of the model's recurrent layers."""
    return sum(math.prod(layer.state_shape) * layer.state_dtype(dtype).itemsize for layer in layers)


def split_state_slots(slots: int, rows: int, workload: Workload) -> tuple[int, int]:
    """Divide the recurrent-state cache between running requests and snapshots, and return the two counts.

    Each of the `slots` holds one sequence's state. A snapshot is a saved state that later requests can start
    from. There is always room for one request and `MIN_SNAPSHOTS` snapshots, and never for more than `rows`
    requests.
    """
    # With several chat turns, each request may need two saved states: after its prompt and after its reply.
    # With one turn, only shared prefixes are worth saving.
    if workload.multi_turn:
        useful, share = 2 * workload.max_requests, 1 / 2
    else:
        useful, share = workload.max_requests // 4, 4 / 5
    rows = max(1, min(rows, int(share * slots), slots - MIN_SNAPSHOTS))
    return rows, max(MIN_SNAPSHOTS, min(MIN_SNAPSHOTS + useful, slots - rows))


class StateCache:
    """Stores the states of a model's recurrent layers during generation, in one slot for each sequence.

    Slots start uninitialised, so on a CPU an unused one costs nothing.
    """

    def __init__(self, layers: Mapping[StateKey, RecurrentLayer], slots: int, like: Tensor) -> None:
        kinds = {name: (layer.state_shape, layer.state_dtype(like.dtype)) for name, layer in layers.items()}
        # Layers of the same shape share one tensor, [layers, slots, ...], so that a single call copies a
        # state in all of them.
        stacks = {
            (shape, dtype): like.new_empty(count, slots, *shape, dtype=dtype)
            for (shape, dtype), count in Counter(kinds.values()).items()
        }
        unused = {kind: iter(stack.unbind()) for kind, stack in stacks.items()}
        self.layers = {name: next(unused[kind]) for name, kind in kinds.items()}  # [slots, ...] each
        self._stacks = list(stacks.values())
        self.nbytes = sum(stack.nbytes for stack in self._stacks)

    def copy(self, source: int | None, target: int) -> None:
        """Copy a sequence's recurrent states to another cache slot. If `source` is None, write zeros."""
        for stack in self._stacks:
            stack[:, target] = 0 if source is None else stack[:, source]


SnapshotKey = tuple[KVCacheBlock, int]  # the block of the last token, and the sequence length


class StateManager:
    """Decides which slot of the recurrent-state cache each running request and each saved prefix uses.

    The request in row `n` of the batch has slot `n`, so a decode step updates its state in place. The saved
    states of prefixes ("snapshots") have the slots after those. This class only plans. The caller must first
    make the copies that `take_copies` returns, and then run the prefill chunks in order, since a chunk may
    read or overwrite a slot that an earlier one wrote.
    """

    def __init__(self, rows: int, snapshots: int, multi_turn: bool) -> None:
        self.rows: list[BlockTable] = []
        self._copies: list[tuple[int, int]] = []
        self._slots, self._multi_turn = range(rows, rows + snapshots), multi_turn
        self._snapshots = OrderedDict[SnapshotKey, int]()  # the least recently used comes first

    def assign_rows(self, running: list[BlockTable]) -> None:
        """Put the n `running` sequences in the slots 0 to n - 1 of the recurrent-state cache.

        A sequence keeps its slot if it can. New sequences, and those with a slot of n or more, fill the gaps.
        The states themselves move only when the caller makes the copies that `take_copies` returns.
        """
        staying, old_slots = set(running), {table: slot for slot, table in enumerate(self.rows)}
        unassigned = [table for table in running if old_slots.get(table, len(running)) >= len(running)]
        self.rows = [
            self.rows[slot] if slot < len(self.rows) and self.rows[slot] in staying else unassigned.pop()
            for slot in range(len(running))
        ]
        self._copies += [
            (old_slots[table], slot)
            for slot, table in enumerate(self.rows)
            if old_slots.get(table, slot) != slot
        ]

    def finish(self, table: BlockTable) -> None:
        """Save a finished request's recurrent state, so that the next chat turn can continue from it."""
        if self._multi_turn:
            target = self._snapshot_slot(snapshot_key(table, table.length))
            self._copies.append((self.rows.index(table), target))

    def take_copies(self) -> list[tuple[int, int]]:
        """Return and clear the queue of recurrent states to copy between cache slots, as (from, to) pairs."""
        copies, self._copies = self._copies, []
        return copies

    def plan_prefill(
        self, admitted: Mapping[BlockTable, list[int]], forks: list[SnapshotKey]
    ) -> list[PrefillChunk]:
        """Return the chunks of tokens to prefill for new requests, in a model with recurrent layers.

        Each request starts from the longest of its prefixes whose recurrent state is cached. `forks` are the
        positions at which requests diverge from each other. The state is saved at each of them, for other
        requests to start from.
        """
        row_slots = {table: slot for slot, table in enumerate(self.rows)}
        wanted = defaultdict[KVCacheBlock, set[int]](set)
        for block, length in forks:
            wanted[block].add(length)
        chunks: list[PrefillChunk] = []
        for table, ids in admitted.items():
            start, source = 0, None
            if cached := list(_keys_along(table, {block: block.snapshots for block in table.blocks})):
                start, source = cached[-1][1], self._snapshots[cached[-1]]
            for block, length in cached:
                if length == start or length in wanted[block]:
                    self._snapshots.move_to_end((block, length))
            if start < len(ids):
                stops = [key for key in _keys_along(table, wanted) if start < key[1] < len(ids)]
                for block, stop in (*stops, snapshot_key(table, len(ids))):
                    targets = [row_slots[table]]
                    if self._multi_turn or stop in wanted[block]:
                        targets.append(self._snapshot_slot((block, stop)))
                    chunks.append(PrefillChunk(table, start, ids[start:stop], source, tuple(targets)))
                    start, source = stop, row_slots[table]
            elif chunks and source in chunks[-1].targets:  # another member of the previous chunk's group
                last = chunks[-1]
                chunks[-1] = last._replace(targets=(*last.targets, row_slots[table]))
            else:
                chunks.append(PrefillChunk(table, start, [], source, (row_slots[table],)))
        return chunks

    def _snapshot_slot(self, key: SnapshotKey) -> int:
        """Return the cache slot in which to save the recurrent layers' state after a prefix.

        If no slot is free, the least recently used saved state is evicted.
        """
        if key in self._snapshots:
            slot = self._snapshots.pop(key)
        elif len(self._snapshots) < len(self._slots):
            slot = self._slots[len(self._snapshots)]
        else:  # snapshots of evicted blocks are never looked up, so they leave first
            (block, length), slot = self._snapshots.popitem(last=False)
            block.snapshots.remove(length)
        self._snapshots[key] = slot
        key[0].snapshots.add(key[1])
        return slot


def snapshot_key(table: BlockTable, length: int) -> SnapshotKey:
    """Return the dict key under which a sequence's recurrent state after `length` tokens is cached."""
    return next(block for block in reversed(table.blocks) if block.start < length), length


def _keys_along(table: BlockTable, lengths: Mapping[KVCacheBlock, set[int]]) -> Iterator[SnapshotKey]:
    """Yield the keys of the recurrent states that may be cached for this sequence's prefixes, in order.

    A key is (KV-cache block, prefix length). `lengths` has the prefix lengths to consider for each block.
    """
    for block, count in table.spans(table.length):
        for length in sorted(lengths.get(block, ())):
            if length <= block.start + count:
                yield block, length


@dataclass(frozen=True)
class StepRecurrence:
    """Advances each running request's recurrent state by one token, in place. Batch row `n` uses slot `n`."""

    states: StateCache
    # [rows]: the batch row whose output each row returns. Real rows return their own. A CUDA graph's padding
    # rows return row 0's, because they write to its KV-cache slot and must write the same keys and values.
    sources: Tensor | None
    active: Tensor | None  # [rows], bool: an inactive row's state is unchanged, and its output is junk

    def __call__(self, slot: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        """Advance one recurrent layer by a token for each request. Inputs and output are `[1, rows, ...]`."""
        inputs = tuple(tensor.transpose(0, 1) for tensor in inputs)  # [rows, 1, ...]
        state, before = self.states.layers[slot][: len(inputs[0])], None
        if self.active is not None:
            active = self.active[:, None, None]
            if isinstance(recurrence, Convolution):
                before = state.clone()
            else:  # a scan's state is too large to copy
                inputs = tuple(x * active if n in recurrence.gates else x for n, x in enumerate(inputs))

        if state.is_cpu or recurrence.plain:
            output = _plain_step(recurrence, inputs, state)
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
    """Return the function that runs the recurrent layers in a prefill, and reads and writes `states`.

    The cache ends up as if the chunks had run one after another. The work is done by `SegmentRecurrence`, as
    in training, which names each starting state by the range of packed tokens that produced it. So a state
    that is already cached gets a made-up range past the last token, and the zero state gets an empty range.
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

    write_spans: dict[Hashable, range] = {span: span for span in written.values() if 0 < span.stop <= width}
    spans = [range(0), *read_spans.values(), *write_spans.values()]
    index_by_span = {span: index for index, span in enumerate(spans)}
    targets, indices = upload([list(written), [index_by_span[span] for span in written.values()]], device)
    slots = _StateSlots(read_spans, write_spans, states=states, written=(targets, indices))
    return SegmentRecurrence(segments, device, slots)


@dataclass(frozen=True, kw_only=True)
class _StateSlots(PrefixCache):
    """Gives generation's cache of recurrent states the `read` and `write` of training's `PrefixCache`.

    So prefill can run recurrent layers with the same code as training.
    """

    states: StateCache
    # The cache slots to write, and which state goes into each: an index into the list [zero state, *states of
    # `read_spans`, *states of `write_spans`].
    written: tuple[Tensor, Tensor]

    def read(self, key: StateKey, trained: bool) -> list[Tensor]:
        return [self.states.layers[key][cast(int, source)] for source in self.read_spans]

    def write(self, key: StateKey, tensors: Iterable[Tensor], output: Tensor) -> Tensor:
        layer, (targets, indices) = self.states.layers[key], self.written
        states = torch.stack([torch.zeros_like(layer[0]), *self.read(key, False), *tensors])
        layer.index_copy_(0, targets, states.index_select(0, indices))
        return output


def _plain_step(recurrence: Recurrence, inputs: RecurrenceInputs, state: Tensor) -> Tensor:
    """Advance a recurrent layer's state by one token in plain torch, in place, and return the output.

    Inputs and output are `[rows, 1, ...]`. transformers' plain functions for this allocate several tensors of
    the state's size, and on a CPU `conv1d` is slow on one token.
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
    """Advance a Mamba-2 layer's state by one token, and return its output, `[rows, heads, dim]` like `x`.

    `B` and `C` are `[rows, groups, state size]`.
    """
    state.mul_((dt * scan.A).exp()[..., None, None])
    by_group = state.view(*B.shape[:2], -1, B.shape[2])
    by_group.addcmul_((x * dt[..., None]).reshape(*B.shape[:2], -1, 1), B[:, :, None])
    return (C[:, :, None] @ by_group.mT).view(x.shape).addcmul_(x, scan.D[:, None])
