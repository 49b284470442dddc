"""Replays the decode step as a CUDA graph, and pads its shapes so that few graphs are needed."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.local.attention_metadata import AttentionShape, BlockTier, IntArray
from padless.engines.local.sampling import Sampler

StepFn = Callable[[Tensor], Tensor]
CaptureFn = Callable[[StepFn, Tensor, Any], StepFn]

MIN_ROWS = 64  # a step this small is bound by reading the weights, so fewer would not repay a capture
COMPUTE_BOUND_ROWS = 256  # above this, a padding row costs as much matmul time as a real one
MIN_HYBRID_ROWS = 8  # in a hybrid model even a padding row reads and writes a recurrent state
MIN_WIDTH = 4  # blocks in a row
MIN_PAIRS = 256  # of a request and a block that it reads
MAX_SEGMENTS = 2**16 - 1  # the height of FlashAttention's launch grid
MAX_GRAPHS = 64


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


class StepSpec(NamedTuple):
    """Everything that a decode step depends on besides its input tensor. Each needs its own CUDA graph."""

    shapes: tuple[AttentionShape, ...]  # for each `LayerGroup` of the model
    sampler: Sampler
    with_logits: bool = False

    @property
    def rows(self) -> int:
        return self.shapes[0].rows


class CudaGraphRunner:
    """The CUDA graphs of the decode step. Only one runs at a time, so they share a memory pool."""

    def __init__(
        self, capture: CaptureFn, max_rows: int, num_blocks: int, block_size: int, hybrid: bool
    ) -> None:
        self._min_rows = MIN_HYBRID_ROWS if hybrid else MIN_ROWS
        self._capture, self._max_rows = capture, max_rows
        self._num_blocks, self._block_size = num_blocks, block_size
        self._replays: dict[StepSpec, StepFn] = {}  # least recently used first
        self._pool: Any = None
        self._filled = 0  # tokens that the previous burst read

    def replay(self, spec: StepSpec, step: StepFn, inputs: Tensor) -> Tensor:
        """Return `step(inputs)` by replaying the CUDA graph for `spec`, which is captured on first use.

        The first of `inputs` has a flag for each request in the batch. In a model with recurrent layers, a
        flag of 0 leaves that request's recurrent state unchanged.
        """
        if spec in self._replays:
            self._replays[spec] = self._replays.pop(spec)
        else:
            if len(self._replays) == MAX_GRAPHS:
                # Drop them all: with any one graph, torch frees the cuBLAS workspace that the others use too.
                self._replays.clear()
            if not self._replays and inputs.is_cuda:
                self._pool = torch.cuda.graph_pool_handle()
            # Capturing runs the step, which must not advance the recurrent states.
            inactive = F.pad(inputs[spec.rows :], (spec.rows, 0))
            self._replays[spec] = self._capture(step, inactive, self._pool)
        return self._replays[spec](inputs).clone()  # the next replay overwrites the graph's own output

    def pad_for_flash(self, group: int, min_shape: AttentionShape) -> AttentionShape:
        """Pad the shape of layer group number `group` to one that has a CUDA graph, or else round it up.

        FlashAttention reads only the filled slots of the KV cache. A padding pair still has its query copied,
        and a padding segment starts thread blocks that exit at once, so neither is ever more than half.
        """
        rows = self._padded_rows(min_shape.rows)
        needed = min_shape.width, min_shape.pairs, min_shape.segments
        smallest = [max(count, least) for count, least in zip(needed, (MIN_WIDTH, MIN_PAIRS, MIN_PAIRS))]
        for shape in self._captured_shapes(group, rows):
            sizes = shape.width, shape.pairs, shape.segments
            if all(count <= size <= 2 * least for count, size, least in zip(needed, sizes, smallest)):
                return shape
        width, pairs, segments = map(_round_up, smallest)
        return AttentionShape(rows, width, pairs, min(segments, MAX_SEGMENTS))

    def pad_for_matmul(
        self, group: int, min_shape: AttentionShape, readers: IntArray, filled: int
    ) -> AttentionShape:
        """Pad the shape of layer group number `group` to one that has a CUDA graph, or else leave it room.

        `readers` has the number of requests that read each KV-cache block, in descending order, and `filled`
        is the number of tokens in those blocks. Matmul attention computes the padding blocks too, so the
        padded shape holds at most `2 * filled` tokens, or 25% more blocks than `min_shape` if that is more.
        """
        rows = self._padded_rows(min_shape.rows)
        max_blocks = min(self._num_blocks, max(2 * filled // self._block_size, min_shape.blocks * 5 // 4))
        growing, self._filled = filled > self._filled, filled
        for shape in self._captured_shapes(group, rows):
            if (
                min_shape.width <= shape.width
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
        if left:
            tiers.append(BlockTier(left, 1))
        return AttentionShape.for_matmuls(rows, 2 * min_shape.width, tiers)

    def _captured_shapes(self, group: int, rows: int) -> list[AttentionShape]:
        """Return a layer group's shapes in the CUDA graphs of this batch size, most recently used first."""
        return [spec.shapes[group] for spec in reversed(self._replays) if spec.rows == rows]

    def _padded_rows(self, rows: int) -> int:
        round_up = _power_of_two if rows <= COMPUTE_BOUND_ROWS else _round_up
        return min(self._max_rows, max(self._min_rows, round_up(rows)))


def _round_up(at_least: int) -> int:
    """Return the smallest of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that is large enough."""
    power = _power_of_two(at_least)
    return power * 3 // 4 if at_least <= power * 3 // 4 else power


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
