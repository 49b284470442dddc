"""Runs recurrent layers (convolutions and scans) on a packed row, so that sequences do not mix.

In a packed row with shared prefixes, the token before a given one may belong to another sequence. A
convolution therefore runs on a copy of the row in which each sequence's own tokens are preceded by the last
few tokens of its prefix. For a scan, the row is cut into *pieces* wherever sequences diverge. Each piece
starts from the final state of its prefix, and independent pieces are padded and batched into one call.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.kernels.prefix_cache import PrefixCache, StateKey
from padless.kernels.recurrent.recurrences import Convolution, Recurrence, RecurrenceInputs, Scan
from padless.layout.inputs import upload
from padless.layout.microbatch import Positions, Segment
from padless.parallel.device import value_for_device

START = -1  # the position before a sequence's first token, where the state is zero
# If a sequence diverges within this many tokens of a stored recurrent state, those tokens are scanned again,
# which costs less than storing another state.
MAX_RESCAN = 16
MAX_PIECES = 64  # the most pieces in one call of a scan, since the call holds a state for each
CALL_COST = {"cpu": 24, "cuda": 1024}  # the tokens of padding that cost as much as one more call of a scan
# The activations of this many tokens in a block take about as much memory as the states that a scan saves for
# one sequence of its batch.
SHORT_PIECE = 16


class ScanPiece(NamedTuple):
    """Consecutive tokens of a packed row (`span`) that a recurrent layer processes without interruption.

    The layer starts from its recurrent state after the token at index `previous` of the packed row.
    """

    previous: int
    rescanned: list[int]  # positions scanned before `span` only to reach its state. Their outputs are unused
    span: range

    @property
    def length(self) -> int:
        return len(self.rescanned) + len(self.span)


class SegmentRecurrence:
    """Runs the recurrent layers on one packed microbatch, continuing each sequence from its prefix.

    `read_spans` are the prefixes that earlier microbatches computed, whose final recurrent states it reads
    from `cache`. `write_spans` are the prefixes that later microbatches continue, whose final states it
    caches. A cached state has no batch dimension.
    """

    def __init__(
        self, segments: list[Segment], device: torch.device, cache: PrefixCache | None = None
    ) -> None:
        self.cache, self.device = cache or PrefixCache(), device
        self.segments = sorted((s for s in segments if s.span), key=lambda segment: segment.span.start)
        self.width = self.segments[-1].span.stop
        self.write_positions = [span[-1] for span in self.cache.write_spans.values()]
        self._convolution_indices: dict[int, list[Tensor]] = {}  # by the convolution's history

    def __call__(self, key: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        cached = self.cache.read(key, any(tensor.requires_grad for tensor in inputs))
        if isinstance(recurrence, Convolution):
            output, states = self._convolve(recurrence, inputs[0].squeeze(0), cached)
        else:
            output, states = self._scan(recurrence, inputs, cached)
        return self.cache.write(key, states, output[None])

    def _convolve(
        self, convolution: Convolution, row: Tensor, cached: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Run a recurrent layer's causal convolution on a packed `[tokens, channels]` row.

        Returns the output, and the last few inputs of each prefix that a later microbatch continues.
        """
        history = convolution.history
        if history not in self._convolution_indices:
            read_spans = self.cache.read_spans.values()
            sources, outputs = _build_convolution_indices(self.segments, read_spans, self.width, history)
            last_inputs = outputs[self.write_positions, None] + range(1 - history, 1)
            self._convolution_indices[history] = [
                upload(indices, self.device) for indices in (sources, outputs, last_inputs.flatten())
            ]
        input_index, output_index, state_index = self._convolution_indices[history]
        zeros = row.new_zeros(history, row.shape[1])
        expanded = torch.cat([row, zeros, *cached]).index_select(0, input_index)
        states: tuple[Tensor, ...] = ()
        if self.write_positions:
            shape = len(self.write_positions), history
            states = expanded.index_select(0, state_index).unflatten(0, shape).unbind()
        return convolution.convolve(expanded[None]).squeeze(0).index_select(0, output_index), states

    def _scan(
        self, scan: Scan, inputs: RecurrenceInputs, cached: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Run a recurrent layer's scan (Mamba-2 or Gated DeltaNet) on a packed row.

        Returns the output, and the recurrent state after each prefix that a later microbatch continues.
        """
        input_index, padding_index, output_index = self._scan_indices
        # Select the inputs of all scan calls at once, and split them. Slicing the row for each call would
        # make each backward pass allocate a gradient as large as the row.
        gathered = [tensor.squeeze(0).index_select(0, input_index) for tensor in inputs]
        for gate in scan.gates:
            gathered[gate] = gathered[gate].index_fill(0, padding_index, 0)
        sizes = [len(pieces) * pieces[0].length for pieces in self._calls]
        # Maps a token's position to the recurrent state after that token.
        states = {span[-1]: state for span, state in zip(self.cache.read_spans.values(), cached)}
        states[START] = torch.zeros((), device=self.device).expand(scan.state_shape(inputs))
        outputs = []
        for pieces, *tokens in zip(self._calls, *(tensor.split(sizes) for tensor in gathered)):
            call = partial(_scan_pieces, scan, pieces, [states[piece.previous] for piece in pieces])
            # For backward, a scan saves several states for each span in its batch. If the spans are short,
            # those outweigh the activations, so recompute them instead.
            if torch.is_grad_enabled() and sum(len(piece.span) for piece in pieces) < SHORT_PIECE * (
                len(pieces) - 1
            ):
                call = partial(checkpoint, call, use_reentrant=False, preserve_rng_state=False)
            output, final_states = call(*tokens)
            outputs.append(output)
            for piece, state in zip(pieces, final_states):
                if piece.span[-1] in self._state_positions:
                    states[piece.span[-1]] = state
        output = torch.cat(outputs).index_select(0, output_index)
        return output, tuple(states[position] for position in self.write_positions)

    @cached_property
    def _calls(self) -> list[list[ScanPiece]]:
        pieces = split_into_pieces(self.segments, self.write_positions)
        return list(batch_pieces(pieces, value_for_device(CALL_COST, self.device)))

    @cached_property
    def _state_positions(self) -> set[int]:
        """The packed row's token indices after which a recurrent layer's state must be saved.

        Either other tokens of this microbatch start from that state, or it is cached for a later microbatch
        that continues the sequence.
        """
        return {piece.previous for pieces in self._calls for piece in pieces} | set(self.write_positions)

    @cached_property
    def _scan_indices(self) -> list[Tensor]:
        return [upload(indices, self.device) for indices in _build_scan_indices(self._calls, self.width)]


def _scan_pieces(
    scan: Scan, pieces: list[ScanPiece], states: list[Tensor], *tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Run a recurrent layer's scan on several token spans (`pieces`) as one batch.

    Each span starts from its own recurrent state in `states`. `tokens` and the output hold the spans end to
    end, each padded to the length of the first. Returns the output and the final states.
    """
    initial = torch.stack(states) if any(piece.previous != START for piece in pieces) else None
    output, final = scan(tuple(tensor.unflatten(0, (len(pieces), -1)) for tensor in tokens), initial)
    return output.flatten(0, 1), final


def _parent_position(segment: Segment) -> int:
    """Return the index in the packed input of the last token of a sequence's shared prefix.

    Returns `START` if the sequence has no such prefix.
    """
    return segment.ancestors[-1][-1] if segment.ancestors else START


def split_into_pieces(segments: list[Segment], ends: Iterable[int]) -> list[ScanPiece]:
    """Cut a packed row into token spans, each of which a recurrent layer can run from one initial state.

    A span ends wherever the recurrent state must be stored: at each token index in `ends`, and at the end of
    a prefix that several sequences share. If such a prefix ends within `MAX_RESCAN` tokens of a stored state,
    those tokens are scanned again instead. A span is listed after the one whose final state it starts from.
    """
    ends = set(ends)
    cuts = sorted(ends | {_parent_position(segment) for segment in segments})
    # For each position where sequences diverge but no state is stored: the position of the nearest stored
    # state, and the positions to scan again from there.
    detours: dict[int, tuple[int, list[int]]] = {}
    pieces = []
    for segment in segments:
        parent = _parent_position(segment)
        previous, rescanned = detours.get(parent, (parent, []))
        start, stop = segment.span.start, segment.span.stop
        for cut in cuts[bisect_left(cuts, start) : bisect_left(cuts, stop)]:
            piece = ScanPiece(previous, rescanned, range(start, cut + 1))
            if cut in ends or piece.length > MAX_RESCAN:
                pieces.append(piece)
                previous, rescanned, start = cut, [], cut + 1
            else:
                detours[cut] = previous, [*rescanned, *piece.span]
        if start < stop:
            pieces.append(ScanPiece(previous, rescanned, range(start, stop)))
    return pieces


def batch_pieces(pieces: list[ScanPiece], call_cost: int) -> Iterator[list[ScanPiece]]:
    """Group token spans (`pieces`) into batches, one for each call of a recurrent layer's scan kernel.

    The spans of a batch are of similar length, longest first, and none starts from the recurrent state that
    another ends with. `call_cost` is the cost of one more kernel call, in tokens of padding.
    """
    continued = {piece.previous for piece in pieces}
    depths: dict[int, int] = {}
    levels: dict[int, list[ScanPiece]] = {}
    for piece in pieces:
        depths[piece.span[-1]] = depth = depths.get(piece.previous, 0) + 1
        # Spans whose final state no other span needs all run last, where they form the largest batches.
        levels.setdefault(depth if piece.span[-1] in continued else len(pieces) + 1, []).append(piece)
    for _, level in sorted(levels.items()):
        call: list[ScanPiece] = []
        for piece in sorted(level, key=lambda piece: -piece.length):
            # Padding takes memory too, so a span is never padded to much more than twice its length.
            max_length = piece.length + min(call_cost, piece.length + MAX_RESCAN)
            if call and (call[0].length > max_length or len(call) == MAX_PIECES):
                yield call
                call = []
            call.append(piece)
        yield call


def _build_scan_indices(calls: list[list[ScanPiece]], width: int) -> tuple[Positions, Positions, Positions]:
    """Return indices that rearrange a packed row into padded batches for a recurrent layer, and back.

    The packed row has `width` tokens. Take all batches flattened and concatenated into one list of slots. The
    three arrays are: for each slot, the index of its token in the packed row; the slots that are padding; and
    for each token of the packed row, its slot.
    """
    total = sum(len(pieces) * pieces[0].length for pieces in calls)
    sources, is_real, outputs = np.empty(total, np.int64), np.zeros(total, bool), np.empty(width, np.int64)
    start = 0
    for pieces in calls:
        for piece in pieces:
            first, stop = start + len(piece.rescanned), start + piece.length
            sources[start:first] = piece.rescanned
            sources[first:stop] = np.arange(piece.span.start, piece.span.stop)
            is_real[start:stop] = True
            outputs[piece.span.start : piece.span.stop] = np.arange(first, stop)
            start += pieces[0].length
            sources[stop:start] = piece.span[-1]
    return sources, np.flatnonzero(~is_real), outputs


def _build_convolution_indices(
    segments: list[Segment], cached_spans: Iterable[range], width: int, history: int
) -> tuple[Positions, Positions]:
    """Return indices that expand a packed row for a causal convolution, and indices that undo that.

    In the expanded row, each sequence's own tokens come after the `history` tokens that precede them in that
    sequence. The first array selects the expanded row from the concatenation of the packed row, `history`
    zeros, and the last `history` inputs of each prefix that an earlier microbatch computed. The second array
    gives, for each token of the packed row, its index in the expanded row.
    """
    ends = [START, *(span[-1] for span in cached_spans)]
    outside = {end: width + index * history + np.arange(history) for index, end in enumerate(ends)}
    sources, outputs = np.empty(width + len(segments) * history, np.int64), np.empty(width, np.int64)
    for index, segment in enumerate(segments):
        positions, parent = np.arange(segment.span.start, segment.span.stop), _parent_position(segment)
        outputs[positions] = positions + (index + 1) * history
        sources[outputs[positions]] = positions
        if parent in outside:
            predecessors = outside[parent]
        else:
            predecessors = sources[outputs[parent] + 1 - history : outputs[parent] + 1]
        first = outputs[positions[0]]
        sources[first - history : first] = predecessors
    return sources, outputs
