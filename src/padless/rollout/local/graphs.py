"""Replaying the decode step as a CUDA graph, and how long one recording serves."""

from collections.abc import Callable
from functools import cache
from operator import ge

import torch
from torch import Tensor

from padless.rollout.local.cache import Extent

Step = Callable[[Tensor], Tensor]
Recorder = Callable[[Step, Tensor], Step]

FEW_ROWS = 64  # a step of so many is bound by reading the weights, so fewer would not repay a recording


def record(step: Step, state: Tensor) -> Step:
    """The step must give the same result when it is run twice. Each replay overwrites the one before."""
    given, graph, stream = state.clone(), torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # around the capture too, which stays on its stream if it fails
        step(given)  # cuBLAS sets itself up on first use, which cannot be captured
        # Thread-local, or NCCL's watchdog thread would invalidate the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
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


def extent_to_replay(recorded: Extent | None, needed: Extent, whole: Extent, filled: int | None) -> Extent:
    """The recorded extent while it serves, and then one with room to grow.

    A kernel that reads its whole extent says how many tokens are `filled`, and is held to twice that. Rows of
    very unlike lengths rule that out, and it is then held to a quarter over the least that it could read.
    """
    rows = max(needed.rows, min(whole.rows, FEW_ROWS))
    serves = recorded and all(map(ge, recorded, needed)) and recorded.rows < 2 * rows
    if filled is None:
        return recorded if recorded and serves else whole._replace(rows=rows)
    most = max(2 * filled, needed.tokens * 5 // 4)
    if recorded and serves and recorded.tokens <= most:
        return recorded
    # The other half of the slack is for the rows that will finish meanwhile.
    room = (most - needed.tokens) // 2 // needed.rows
    return needed._replace(own=min(whole.own, needed.own + room), samples=whole.samples)
