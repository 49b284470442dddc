"""A torch.compile backend that counts the kernels which Inductor would generate for an H100.

It runs Inductor on fake CUDA tensors up to the point where Inductor would write Triton code.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch._functorch import config as functorch_config
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.codegen.simd_kernel_features import SIMDKernelFeatures
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.runtime_utils import last_power_of_2
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from padless.selftest.cost.counter import active_counter
from padless.selftest.cost.timing import Kernel

META = torch.device("meta")
# Operators that are left out of a fused kernel's name, unless it has no others.
VIEWS = {"view", "_unsafe_view", "t", "transpose", "permute", "expand", "unsqueeze", "squeeze", "_to_copy"}
# The longest row that a kernel rereads from the GPU's 50 MB L2 cache. A GPU works on several hundred rows at
# once, so longer bf16 rows evict each other, and every loop over them reads memory again.
LONGEST_CACHED_ROW = 32768
H100_PROPERTIES = DeviceProperties(
    type="cuda",
    index=0,
    multi_processor_count=132,
    cc=90,
    major=9,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)

INDUCTOR_OVERRIDES = {
    # Constant folding would replace a graph's meta outputs with empty tensors, and so delete all its work.
    "joint_graph_constant_folding": False,
    # The options below are off because they would time kernels on a real GPU, or share torch's compile cache
    # with real compilations.
    "max_autotune": False,
    "max_autotune_gemm": False,
    "benchmark_fusion": False,
    "benchmark_combo_kernel": False,
    "triton.cudagraphs": False,
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
}
AUTOGRAD_OVERRIDES = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


@dataclass
class Schedule:
    """The kernels into which Inductor split one forward or backward graph."""

    graph: fx.GraphModule  # after Inductor's passes, and back on the meta device
    fused: list[tuple[str, sympy.Expr]]  # each Triton kernel's name, and its bytes in terms of the sizes
    unfused: set[fx.Node]  # matmuls, custom operators and whatever else Inductor calls eagerly
    guards: list[str]  # the conditions on sizes that Inductor added; violating one recompiles
    symbols: dict[sympy.Symbol, tuple[int, int | None]]  # each size's (argument, dimension or None)
    _by_sizes: dict[tuple[int, ...], list[Kernel]] = field(default_factory=dict)

    def sizes(self, args: Sequence[Any]) -> tuple[int, ...]:
        """Return the value of each of `symbols` in `args`, the arguments of one call of the graph."""
        return tuple(
            args[index] if dim is None else args[index].shape[dim] for index, dim in self.symbols.values()
        )

    def fused_kernels(self, args: Sequence[Any]) -> list[Kernel]:
        """Return the graph's Triton kernels, each with the number of bytes that it reads and writes.

        The byte counts are computed for the tensor shapes in `args`, the arguments of one call of the graph.
        """
        if (sizes := self.sizes(args)) not in self._by_sizes:
            values = dict(zip(self.symbols, map(sympy.Integer, sizes)))
            self._by_sizes[sizes] = [Kernel("fused", name, int(n.xreplace(values))) for name, n in self.fused]
        return self._by_sizes[sizes]


def schedule_for_h100(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    is_backward: bool = False,
    is_inference: bool = False,
    **_: Any,
) -> Schedule:
    """Schedule a graph as Inductor's `codegen_and_compile` does, with meta tensors made fake CUDA ones."""
    fake_mode: Any = detect_fake_mode(example_inputs)
    shape_env = fake_mode.shape_env
    known_guards = len(shape_env.guards)
    # Creating a fake CUDA tensor opens a CUDA context if there is a GPU, so use this process's own device.
    cuda = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    with fake_mode:
        inputs = [_fake_on(cuda, value) for value in example_inputs]
    _replace_device(graph, META, cuda)
    with _pretend_h100(), DebugContext(), torch.no_grad(), V.set_fake_mode(fake_mode):
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering = GraphLowering(
            graph, inputs, shape_env=shape_env, is_inference=is_inference, is_backward=is_backward
        )
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering._update_scheduler()
            nodes: list[Any] = lowering.scheduler.nodes
            fused = [(name, _in_input_sizes(moved)) for name, moved in _triton_kernels(nodes)]
    _replace_device(graph, cuda, META)
    unfused = {node.node.fx_node for node in nodes if node.is_extern()}
    guards = list(dict.fromkeys(str(guard.expr) for guard in shape_env.guards[known_guards:]))
    return Schedule(graph, fused, unfused, guards, _find_size_symbols(inputs))


@contextmanager
def _pretend_h100() -> Iterator[None]:
    """Make Inductor believe that it is compiling for an H100.

    The functions that cache device properties are themselves replaced, so the fake values are never cached.
    """
    with (
        patch.object(DeviceProperties, "create", lambda _: H100_PROPERTIES),
        patch.object(scheduler, "has_triton", lambda: True),
        # `copy_` and `contiguous` first switch to the tensor's CUDA device, which a CPU build of torch cannot
        # do. So call their ATen operators directly.
        patch.object(FakeTensor, "copy_", lambda *args: torch.ops.aten.copy_(*args)),
        patch.object(FakeTensor, "contiguous", lambda *args, **kw: torch.ops.aten.contiguous(*args, **kw)),
    ):
        yield


def _fake_on(device: torch.device, value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_meta):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)


def _replace_device(graph: fx.GraphModule, old: torch.device, new: torch.device) -> None:
    def move(value: Any) -> Any:
        return new if isinstance(value, torch.device) and value.type == old.type else value

    for node in graph.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)
    graph.recompile()


def _find_size_symbols(inputs: Sequence[Any]) -> dict[sympy.Symbol, tuple[int, int | None]]:
    symbols: dict[sympy.Symbol, tuple[int, int | None]] = {}
    for position, value in enumerate(inputs):
        for dim, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, SymInt) and size.node.expr.is_symbol:
                symbols.setdefault(size.node.expr, (position, dim))
    return symbols


def _in_input_sizes(expression: Any) -> sympy.Expr:
    """Rewrite a symbolic expression so that its only symbols are the dimensions of the graph's inputs."""
    sizes = V.graph.sizevars
    return sizes.shape_env.replace(sizes.remove_precomputed_replacements(sympy.sympify(expression)))


def _triton_kernels(nodes: list[Any]) -> Iterator[tuple[str, sympy.Expr]]:
    """Yield the name and the memory traffic, in bytes, of each kernel that Inductor would generate."""
    for node in nodes:
        if node.is_extern() or isinstance(node, scheduler.NopKernelSchedulerNode) or not node.is_gpu():
            continue
        _guard_index_width(node)
        yield _kernel_name(node), _bytes_moved(node)
        if isinstance(node, scheduler.FusedMixOrderReductions):
            yield from _after_mix_order_reduction(node)


def _kernel_name(node: Any) -> str:
    origins = {origin for part in node.get_nodes() for origin in part.node.get_origins()}
    operators = {op._opname for origin in origins if (op := origin.meta.get("original_aten"))}
    kind = "reduction" if node.is_reduction() else "pointwise"
    return f"{kind}: {' '.join(sorted(operators - VIEWS or operators))}"


def _bytes_moved(node: Any) -> sympy.Expr:
    """Return the bytes that a kernel reads and writes, without the buffers that stay in its registers."""
    parts, loops = node.get_nodes(), _loops(node)
    loop_index = {part: number for number, loop in enumerate(loops) for part in loop}
    stored, made_in = set(), {}
    for part in parts:
        for buffer in part.get_outputs():
            users = [user.node for user in buffer.users if not user.is_weak]
            made_in[buffer.get_name()] = loop_index[part]
            outlives_kernel = buffer.get_mutations() or any(user not in loop_index for user in users)
            is_whole_row = not part.is_reduction() and part.group[1] != (node.group[1][0], 1)
            used_in_other_loop = any(loop_index.get(user) != loop_index[part] for user in users)
            if outlives_kernel or (is_whole_row and used_in_other_loop):
                stored.add(buffer.get_name())
    writes = {write for part in parts for write in part.read_writes.writes if write.name in stored}
    if len(loops) > 1 and V.graph.sizevars.optimization_hint(node.group[1][1]) <= LONGEST_CACHED_ROW:
        loops = [parts]
    reads = sympy.Integer(0)
    for number, loop in enumerate(loops):
        in_registers = {name for name, made in made_in.items() if made >= number or name not in stored}
        accesses = {read for part in loop for read in part.read_writes.reads}
        reads += _accessed_bytes({read for read in accesses if read.name not in in_registers})
    return reads + _accessed_bytes(writes)


def _loops(node: Any) -> list[list[Any]]:
    """Group a fused kernel's nodes by the loop over its input in which they run.

    For example, softmax loops over each row twice, unless a row fits in registers.
    """
    is_plain_fusion = type(node) is scheduler.FusedSchedulerNode  # its subclasses have kernels of their own
    if not (is_plain_fusion and node.is_reduction()):
        return [node.get_nodes()]
    codegen = node.scheduler.get_backend(node.get_device()).choose_node_backend(node)
    steps = codegen.generate_node_schedule(node.get_nodes(), *node.group[1])
    if V.choices.should_use_persistent_reduction(SIMDKernelFeatures(steps, *node.group[1]), False):
        return [node.get_nodes()]
    runs = groupby(steps, lambda step: isinstance(step, scheduler.BaseSchedulerNode))
    return [list(run) for is_work, run in runs if is_work]


def _accessed_bytes(accesses: set[Any]) -> sympy.Expr:
    """Return the bytes that one loop of a kernel reads or writes.

    Each element of a buffer counts at most once, since a second read hits the cache.
    """
    total, elements = sympy.Integer(0), defaultdict[str, Any](int)
    for access in accesses:
        if not isinstance(access, MemoryDep):  # other dependencies only order kernels
            continue
        if access.is_indirect():  # a gather or scatter touches what its loop covers, not the whole table
            times = 2 if access.mode == "atomic_add" else 1
            total += times * sympy.prod(access.size) * V.graph.get_dtype(access.name).itemsize
        else:
            elements[access.name] += access.get_numel()
    for name, count in elements.items():
        total += sympy.Min(count, V.graph.get_numel(name), evaluate=False) * V.graph.get_dtype(name).itemsize
    return total


def _after_mix_order_reduction(node: Any) -> Iterator[tuple[str, sympy.Expr]]:
    """Yield the name and memory traffic of the operators that follow Inductor's mix-order reduction.

    That kernel sums a matrix along both axes, and writes partial column sums for each block of matrix rows.
    Eager operators then add up the partial sums and cast the result.
    """
    rows, columns = scheduler.MixOrderReduction.get_numel_rnumel(node.node1)
    per_split = V.graph.sizevars.optimization_hint(rows) // (8 * H100_PROPERTIES.multi_processor_count)
    split = config.triton.mix_order_reduction_split_size or min(max(last_power_of_2(per_split), 16), 128)
    for part in node.node2.get_nodes():
        if part.is_reduction():
            yield "mix-order partial sums", 2 * 4 * columns * sympy.ceiling(rows / split)


def _guard_index_width(node: Any) -> None:
    """Add Inductor's guard that the kernel's indices fit in 32 bits.

    Real code generation adds it too, so the simulation recompiles at the same tensor shapes as a GPU would.
    """
    for part in node.get_nodes():
        SIMDKernelFeatures([part], *part.group[1]).select_index_dtype()


class CountingBackend:
    """A `torch.compile` backend that counts the kernels which an H100 would run, and computes nothing.

    Call the compiled function on meta tensors, inside a `WorkCounter`.
    """

    def __init__(self) -> None:
        self.schedules: list[Schedule] = []  # one for each forward or backward graph compiled so far

    def __call__(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
    ) -> Any:
        if not any(isinstance(value, torch.Tensor) and value.is_meta for value in example_inputs):
            raise ValueError("CountingBackend computes nothing, so it takes only tensors on the meta device.")
        with functorch_config.patch(AUTOGRAD_OVERRIDES):
            inner: Any = self._compile
            return compile_fx.compile_fx(graph, example_inputs, inner, (options or {}) | INDUCTOR_OVERRIDES)

    def _compile(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any
    ) -> Callable[..., Any]:
        with _disable_current_modes():  # a backward graph may be compiled late, under the counter
            schedule = schedule_for_h100(graph, example_inputs, **options)
        self.schedules.append(schedule)
        return _CountingGraph(schedule)


class _CountingGraph:
    """A compiled graph, which adds its kernels to the active counter when it is called."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._boxed_call = True  # so AOTAutograd passes the arguments as one list
        self._sizes: tuple[int, ...] | None = None
        self._results: dict[fx.Node, Callable[[], Tensor]] = {}  # of the fused operators, at those sizes

    def __call__(self, args: list[Any]) -> Any:
        if (sizes := self.schedule.sizes(args)) != self._sizes:
            self._sizes, self._results = sizes, {}
        if counter := active_counter():
            for kernel in self.schedule.fused_kernels(args):
                counter.add(kernel)
        with torch.no_grad():
            return _CountingInterpreter(self.schedule, self._results).boxed_run(args)


class _CountingInterpreter(fx.Interpreter):
    """Runs a graph to get its output shapes, and counts only the operators that Inductor did not fuse.

    Meta kernels are slow and most blocks repeat one call, so `results` keeps a function that
    allocates each fused operator's result.
    """

    def __init__(self, schedule: Schedule, results: dict[fx.Node, Callable[[], Tensor]]) -> None:
        super().__init__(schedule.graph)
        self.unfused, self.results, self.counter = schedule.unfused, results, active_counter()

    def run_node(self, node: fx.Node) -> Any:
        if not self.counter or node in self.unfused or node.op != "call_function":
            return super().run_node(node)
        op = node.target if isinstance(node.target, OpOverload) else None
        if op and op.is_view and self.env[node.all_input_nodes[0]].is_floating_point():
            with torch._C._DisableTorchDispatch():
                return super().run_node(node)
        if (allocate := self.results.get(node)) is not None:
            with torch._C._DisableTorchDispatch():
                return allocate()
        with self.counter.muted():
            result = super().run_node(node)
        # The counter tracks the values of integer tensors, so their operators run every time.
        if op and not op._schema.is_mutable and isinstance(result, Tensor) and result.is_floating_point():
            layout = result.shape, result.stride()
            self.results[node] = partial(torch.empty_strided, *layout, dtype=result.dtype, device=META)
        return result
