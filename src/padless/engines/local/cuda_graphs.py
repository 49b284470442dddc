"""Replaying the decode step as a CUDA graph, and padding its shapes so that few recordings serve."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.local.attention_metadata import BlockTier, DecodeShape, IntArray

StepFn = Callable[[Tensor], Tensor]
CaptureFn = Callable[[StepFn, Tensor, Any], StepFn]

FEW_ROWS = 64  # a step of so many is bound by reading the weights, so fewer would not repay a recording
FEW_HYBRID_ROWS = 8  # each row reads and writes its own recurrent state, one that only pads too
FEW_PAGES = 8  # of a row
MOST_GRAPHS = 32


def capture_graph(step: StepFn, state: Tensor, pool: Any = None) -> StepFn:
    """The step must give the same result when it is run twice. Each replay overwrites the one before."""
    given, graph, stream = state.clone(), torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # around the capture too, which stays on its stream if it fails
        step(given)  # cuBLAS sets itself up on first use, which cannot be captured
        # Thread-local, or NCCL's watchdog thread would invalidate the capture.
        with torch.cuda.graph(graph, pool, stream=stream, capture_error_mode="thread_local"):
            output = step(given)
    torch.cuda.current_stream().wait_stream(stream)

    def replay(state: Tensor) -> Tensor:
        given.copy_(state)
        graph.replay()
        return output

    return replay


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # just one, because cuBLAS keeps a workspace for each


class CudaGraphRunner:
    """A decoder's graphs, by shape. One runs at a time, so they share their memory and their output."""

    def __init__(self, record: CaptureFn, most_rows: int, pages: int, page_size: int, hybrid: bool) -> None:
        self._few_rows = FEW_HYBRID_ROWS if hybrid else FEW_ROWS
        self._record, self._most_rows, self._pages, self._page_size = record, most_rows, pages, page_size
        self._replays: dict[DecodeShape, StepFn] = {}  # the last was used last
        self._pool: Any = None
        self._logits: Tensor | None = None  # [most rows, vocabulary]
        self._filled = 0  # in the burst before

    @property
    def nbytes(self) -> int:
        """An estimate: the output, and twice that for a step's own tensors, of which it is the largest."""
        return 0 if self._logits is None else 3 * self._logits.nbytes

    def replay(self, shape: DecodeShape, step: StepFn, state: Tensor) -> Tensor:
        """`state` starts with a flag for each row, without which its recurrent state stays as it is."""

        def into_output(state: Tensor) -> Tensor:
            logits = step(state)
            if self._logits is None:  # in the first call, which is not captured
                self._logits = logits.new_empty(self._most_rows, logits.shape[1])
            return self._logits[: shape.rows].copy_(logits)

        if not self._replays and state.is_cuda:
            self._pool = torch.cuda.graph_pool_handle()
        if shape in self._replays:
            self._replays[shape] = self._replays.pop(shape)
        else:  # recording runs the step, which must not move the states on
            idle = F.pad(state[shape.rows :], (shape.rows, 0))
            self._replays[shape] = self._record(into_output, idle, self._pool)
        if len(self._replays) > MOST_GRAPHS:
            del self._replays[next(iter(self._replays))]
        return self._replays[shape](state)

    def for_flash(self, least: DecodeShape) -> DecodeShape:
        """FlashAttention reads only what is filled, whatever the shape."""
        return DecodeShape(self._padded_rows(least.rows), max(FEW_PAGES, _power_of_two(least.width)))

    def for_products(self, least: DecodeShape, readers: IntArray, filled: int) -> DecodeShape:
        """A recorded shape that serves, or one with room for the pages to change. `readers` is falling.

        Products read all of a shape's pages. These are held to twice the `filled` tokens or, while pages are
        too empty for that, to a quarter more than the least.
        """
        rows = self._padded_rows(least.rows)
        most = min(self._pages, max(2 * filled // self._page_size, least.pages * 5 // 4))
        growing, self._filled = filled > self._filled, filled
        for shape in reversed(self._replays):
            if (
                shape.rows == rows
                and least.width <= shape.width
                and least.pages <= shape.pages <= most
                and (readers <= shape.capacities[: least.pages]).all()
                and shape.pairs <= 8 * least.pairs
            ):
                return shape
        left = most if growing else least.pages + (most - least.pages) // 4
        tiers = []
        for pages, most_readers in least.tiers:
            if most_readers > 1 and left:
                tiers.append(BlockTier(min(left, pages + pages // 2 + 1), _power_of_two(most_readers)))
                left -= tiers[-1].pages
        return DecodeShape(rows, 2 * least.width, (*tiers, BlockTier(left, 1)) if left else tuple(tiers))

    def _padded_rows(self, rows: int) -> int:
        return min(self._most_rows, max(self._few_rows, _power_of_two(rows)))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
