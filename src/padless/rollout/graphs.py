"""Replaying the decode step as a CUDA graph, where a replay is seen to equal the plain step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]


class Graphs:
    """One graph for each shape of the input. A step must give the same result when it is run twice."""

    usable = True  # for the process: a capture that failed once would fail in every rollout

    def __init__(self) -> None:
        self._replays: dict[torch.Size, Step] = {}
        self._pool: Any = None  # shared, as each output is used up before the next replay

    @classmethod
    @contextmanager
    def off(cls) -> Iterator[None]:
        before, cls.usable = cls.usable, False
        try:
            yield
        finally:
            cls.usable = before

    def __call__(self, step: Step, state: Tensor) -> Tensor:
        if not (state.is_cuda and Graphs.usable):
            return step(state)
        if state.shape not in self._replays:
            try:
                self._pool = self._pool or torch.cuda.graph_pool_handle()
                self._replays[state.shape] = _capture(step, state, self._pool)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                Graphs.usable = False
                warnings.warn(f"Decoding without CUDA graphs: {error}", stacklevel=1)
                return step(state)
        return self._replays[state.shape](state)


def _capture(step: Step, state: Tensor, pool: Any) -> Step:
    given = state.clone()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")  # a step that waits for the host cannot be captured
    try:
        with torch.cuda.stream(side):
            expected = step(given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side)

    graph = torch.cuda.CUDAGraph()
    # Thread-local, or NCCL's watchdog thread would invalidate the capture.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        output = step(given)

    def replay(state: Tensor) -> Tensor:
        given.copy_(state)
        graph.replay()
        return output

    if not (replay(state) - expected).norm() <= 0.01 * expected.norm():
        raise RuntimeError("a replay differs from the step that it recorded")
    return replay
