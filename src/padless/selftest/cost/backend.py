"""A torch.compile backend that counts the kernels Inductor would generate for an H100."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx
from torch.utils._python_dispatch import _disable_current_modes

from padless.selftest.cost.counter import active_counter
from padless.selftest.cost.scheduling import Schedule, schedule_for_h100

INDUCTOR_OVERRIDES = {
    # This pass replaces a graph's meta outputs with empty tensors, and so deletes all its work.
    "joint_graph_constant_folding": False,
    # The rest would time kernels on a real GPU, or read or write what real compilations have cached.
    "max_autotune": False,
    "max_autotune_gemm": False,
    "benchmark_fusion": False,
    "benchmark_combo_kernel": False,
    "triton.cudagraphs": False,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
}
AUTOGRAD_OVERRIDES = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


class CountingBackend:
    """For `torch.compile(backend=...)`. Call the compiled function on meta tensors, inside a `Counter`."""

    def __init__(self) -> None:
        self.schedules: list[Schedule] = []  # one for each forward or backward graph compiled so far

    def __call__(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
    ) -> Any:
        if not any(isinstance(each, torch.Tensor) and each.is_meta for each in example_inputs):
            raise ValueError("CountingBackend computes nothing, so it takes only tensors on the meta device.")
        with functorch_config.patch(AUTOGRAD_OVERRIDES):
            inner: Any = self._compile
            return compile_fx.compile_fx(graph, example_inputs, inner, (options or {}) | INDUCTOR_OVERRIDES)

    def _compile(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], **how: Any
    ) -> Callable[..., Any]:
        with _disable_current_modes():  # a backward graph may be compiled late, under the counter
            schedule = schedule_for_h100(graph, example_inputs, **how)
        self.schedules.append(schedule)
        return _Compiled(schedule)


class _Compiled:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._boxed_call = True  # so AOTAutograd passes the arguments as one list

    def __call__(self, args: list[Any]) -> Any:
        if counter := active_counter():
            for kernel in self.schedule.fused_kernels(args):
                counter.add(kernel)
        with torch.no_grad():
            return _Interpreter(self.schedule).boxed_run(args)


class _Interpreter(fx.Interpreter):
    """Runs the graph for its shapes, and counts only the operators that Inductor leaves as they are."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.graph)
        self.unfused, self.counter = schedule.unfused, active_counter()

    def run_node(self, node: fx.Node) -> Any:
        with self.counter.muted() if self.counter and node not in self.unfused else nullcontext():
            return super().run_node(node)
