"""Replays the decode step as a CUDA graph, and pads its shapes so that few graphs are needed."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.local.paged_attention import BlockTier, DecodeShape, IntArray

StepFn = Callable[[Tensor], Tensor]
CaptureFn = Callable[[StepFn, Tensor, Any], StepFn]

MIN_ROWS = 64  # a step this small is bound by reading the weights, so fewer would not repay a capture
MIN_HYBRID_ROWS = 8  # in a hybrid model even a padding row reads and writes a recurrent state
MIN_WIDTH = 8  # blocks in a row
MAX_GRAPHS = 32


def capture_graph(step: StepFn, inputs: Tensor, pool: Any = None) -> StepFn:
    """Capture `step(inputs)` as a CUDA graph, and return a function that replays it on new inputs.

    `step` must give the same result when it runs twice. Each replay overwrites the previous replay's output.
    """
    static_inputs, graph, stream = inputs.clone(), torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # around the capture too, which stays on its stream if it fails
        step(static_inputs)  # cuBLAS sets itself up on first use, which cannot be captured
        # Thread-local, or NCCL's watchdog thread would invalidate the capture.
        with torch.cuda.graph(graph, pool, stream=stream, capture_error_mode="thread_local"):
            output = step(static_inputs)
    torch.cuda.current_stream().wait_stream(stream)

    def replay(inputs: Tensor) -> Tensor:
        static_inputs.copy_(inputs)
        graph.replay()
        return output

    return replay


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # just one, because cuBLAS keeps a workspace for each


class CudaGraphRunner:
    """The CUDA graphs of the decode step, one for each input shape.

    Only one runs at a time, so they share a memory pool and an output buffer.
    """

    def __init__(
        self, capture: CaptureFn, max_rows: int, num_blocks: int, block_size: int, hybrid: bool
    ) -> None:
        self._min_rows = MIN_HYBRID_ROWS if hybrid else MIN_ROWS
        self._capture, self._max_rows = capture, max_rows
        self._num_blocks, self._block_size = num_blocks, block_size
        self._replays: dict[DecodeShape, StepFn] = {}  # least recently used first
        self._pool: Any = None
        self._logits: Tensor | None = None  # [max rows, vocabulary]
        self._filled = 0  # tokens that the previous burst read

    @property
    def nbytes(self) -> int:
        """An estimate of the graphs' memory: the logits buffer, plus twice that for intermediate tensors."""
        return 0 if self._logits is None else 3 * self._logits.nbytes

    def replay(self, shape: DecodeShape, step: StepFn, inputs: Tensor) -> Tensor:
        """Replay the CUDA graph of `step` for `shape`, capturing it on first use, and return the logits.

        The first of `inputs` has a flag for each request in the batch. In a model with recurrent layers, a
        flag of 0 leaves that request's recurrent state unchanged. The logits are `[rows, vocabulary]`.
        """

        def into_output(inputs: Tensor) -> Tensor:
            logits = step(inputs)
            if self._logits is None:  # in the first call, which is not captured
                self._logits = logits.new_empty(self._max_rows, logits.shape[1])
            return self._logits[: shape.rows].copy_(logits)

        if not self._replays and inputs.is_cuda:
            self._pool = torch.cuda.graph_pool_handle()
        if shape in self._replays:
            self._replays[shape] = self._replays.pop(shape)
        else:  # capturing runs the step, which must not advance the recurrent states
            inactive = F.pad(inputs[shape.rows :], (shape.rows, 0))
            self._replays[shape] = self._capture(into_output, inactive, self._pool)
        if len(self._replays) > MAX_GRAPHS:
            del self._replays[next(iter(self._replays))]
        return self._replays[shape](inputs)

    def pad_for_flash(self, min_shape: DecodeShape) -> DecodeShape:
        """Round a decode step's batch size and blocks per request up to powers of two, to reuse graphs.

        The padding costs little, since FlashAttention reads only the filled slots of the KV cache.
        """
        return DecodeShape(self._padded_rows(min_shape.rows), max(MIN_WIDTH, _power_of_two(min_shape.width)))

    def pad_for_matmul(self, min_shape: DecodeShape, readers: IntArray, filled: int) -> DecodeShape:
        """Pad a decode step's shape to one that has a CUDA graph already, or else to one with room to grow.

        `readers` has the number of requests that read each KV-cache block, in descending order, and `filled`
        is the number of tokens in those blocks. Matmul attention computes the padding blocks too, so the
        padded shape holds at most `2 * filled` tokens, or 25% more blocks than `min_shape` if that is more.
        """
        rows = self._padded_rows(min_shape.rows)
        max_blocks = min(self._num_blocks, max(2 * filled // self._block_size, min_shape.blocks * 5 // 4))
        growing, self._filled = filled > self._filled, filled
        for shape in reversed(self._replays):
            if (
                shape.rows == rows
                and min_shape.width <= shape.width
                and min_shape.blocks <= shape.blocks <= max_blocks
                and (readers <= shape.max_readers[: min_shape.blocks]).all()
                and shape.pairs <= 8 * min_shape.pairs
            ):
                return shape
        left = max_blocks if growing else min_shape.blocks + (max_blocks - min_shape.blocks) // 4
        tiers = []
        for blocks, max_readers in min_shape.tiers:
            if max_readers > 1 and left:
                tiers.append(BlockTier(min(left, blocks + blocks // 2 + 1), _power_of_two(max_readers)))
                left -= tiers[-1].blocks
        return DecodeShape(rows, 2 * min_shape.width, (*tiers, BlockTier(left, 1)) if left else tuple(tiers))

    def _padded_rows(self, rows: int) -> int:
        return min(self._max_rows, max(self._min_rows, _power_of_two(rows)))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
