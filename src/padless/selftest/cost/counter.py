"""A torch dispatch mode that records the GPU kernels that code on the meta device would launch."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch._C._distributed_c10d import FakeWork
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.overrides import enable_reentrant_dispatch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

from padless.selftest.cost.operators import (
    Arguments,
    describe_collective,
    describe_kernel,
    find_tensors,
    named_arguments,
)
from padless.selftest.cost.timing import DEFAULT_STREAM, H100, Cost, Hardware, Lap, Sync, TraceEntry, replay

MAX_TRACKED_BYTES = 2**20  # of a tensor whose values are tracked

# A custom operator in these namespaces is Python code. The operators that it calls are counted instead.
PYTHON_OPERATORS = ("padless", "torch_attn")
_real_tensor = torch.tensor


class HostValues:
    """Tracks the contents of small integer tensors on the meta device, which itself stores no data.

    It repeats on the CPU each operator whose inputs are all known. The cost of attention depends on the
    values of `cu_seqlens`, for example.
    """

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Tensor | None:
        """Return a meta tensor's tracked contents as a CPU tensor, or None if they are unknown."""
        if not tensor.is_meta:
            return tensor
        storage = self._copies.get(tensor.untyped_storage())
        if storage is None:
            return None
        view: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, *view)

    def read(self, tensor: Tensor) -> Tensor:
        """Return a meta tensor's tracked contents, or a tensor of ones if they are unknown.

        Ones are used because, unlike zeros, they are safe to divide by and to take the log of.
        """
        known = self.get(tensor)
        return torch.ones_like(tensor, device="cpu") if known is None else known

    def track(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments, result: Any) -> None:
        """Update the CPU copies of meta tensors' contents after the operator `op` has run."""
        if op.is_view:
            return
        if isinstance(result, Tensor) and self._can_track(op, find_tensors(args, kwargs), result):
            args, kwargs = tree_map_only(Tensor, self.get, (args, kwargs))
            values = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
            storage = result.untyped_storage()
            if storage not in self._copies:
                self._copies[storage] = UntypedStorage(storage.nbytes(), device="cpu")
                self.read(result).copy_(values)
        elif op._schema.is_mutable:
            arguments = named_arguments(op, args, kwargs)
            written = [arguments.get(arg.name) for arg in op._schema.arguments if arg.is_write]
            for tensor in find_tensors(written):
                self._copies.pop(tensor.untyped_storage(), None)

    def _can_track(self, op: OpOverload, inputs: list[Tensor], result: Tensor) -> bool:
        return (
            result.is_meta
            and not result.is_floating_point()
            and result.untyped_storage().nbytes() <= MAX_TRACKED_BYTES
            and "empty" not in op._opname
            and torch.Tag.nondeterministic_seeded not in op.tags
            and all(not tensor.is_meta or tensor.untyped_storage() in self._copies for tensor in inputs)
        )


class WorkCounter(TorchDispatchMode):
    """Records every operator on meta tensors inside `with WorkCounter() as counter`.

    Operators on other devices run as usual. It records memory traffic and FLOPs but no times, so one
    recording can give time estimates for several kinds of `Hardware`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stream = DEFAULT_STREAM
        self._trace: list[tuple[int, TraceEntry]] = []
        self._values = HostValues()
        self._patches: list[ExitStack] = []

    def cost(self, hardware: Hardware = H100) -> Cost:
        return sum(self.laps(hardware), Cost())

    def lap(self) -> None:
        """Start a new lap: a part of the recording whose cost is reported separately.

        Collectives that are still running continue into the new lap.
        """
        self.add(Lap())

    def laps(self, hardware: Hardware = H100) -> list[Cost]:
        """Return the estimated cost of each part of the recording. Each call of `lap()` starts a new part."""
        return replay(self._trace, hardware)

    def add(self, entry: TraceEntry, stream: int | None = None) -> None:
        self._trace.append((self.stream if stream is None else stream, entry))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Record no operators inside this `with` block."""
        trace, self._trace = self._trace, []
        try:
            yield
        finally:
            self._trace = trace

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tell torch.compile to compile as usual. Under a dispatch mode it would otherwise run eagerly."""
        return True

    def __enter__(self) -> "WorkCounter":
        self._patches.append(ExitStack())
        if len(self._patches) == 1:
            self._patches[0].enter_context(_meta_like_cuda())
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._patches.pop():
            super().__exit__(*error)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # DTensor dispatches again, with operators on this rank's shards
        inputs = find_tensors(args, kwargs)
        on_meta = any(tensor.is_meta for tensor in inputs) or _is_meta(kwargs.get("device"))
        # DTensor and the compiler work out shapes on fake tensors, which launches nothing.
        if not on_meta or types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)
        if op.namespace in PYTHON_OPERATORS:
            # Dispatch to the operator's CPU implementation, which is the real Python function. Its meta
            # implementation would only give shapes, and call no operators to count.
            with enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd(), self:
                return op.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if _is_composite(op):  # not yet decomposed, as under inference_mode
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if (result := self._read_back(op, args, kwargs)) is not None:
            self.add(Sync())
            return result

        arguments = named_arguments(op, args, kwargs)
        result = self._run(op, args, kwargs)
        if "c10d" in op.namespace and (collective := describe_collective(op, arguments, result)):
            self.add(collective)
            return result
        self._values.track(op, args, kwargs, result)
        is_upload = op._opname in ("_to_copy", "copy_") and not inputs[-1].is_meta
        if not is_upload and (kernel := describe_kernel(op, arguments, result, self._values.get)):
            self.add(kernel)
        return result

    def _read_back(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Run an operator that copies a meta tensor's values to the host. Return None for other operators."""
        if op._opname == "_local_scalar_dense":
            return self._values.read(args[0]).item()
        if op._opname == "_to_copy" and not _is_meta(kwargs.get("device") or "meta"):
            return op(self._values.read(args[0]), **kwargs)
        if op._opname == "copy_" and not args[0].is_meta:
            return args[0].copy_(self._values.read(args[1]))
        return None

    def _run(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Run an operator on the meta device, with workarounds for operators that torch cannot run there."""
        if op.namespace == "c10d":  # no meta kernels: return the first argument, if any, and a handle
            work = FakeWork().boxed()
            return (args[0], work) if len(op._schema.returns) == 2 else work
        if op._opname.startswith(("_foreach_", "_fused_adam")) and not op._schema.returns:
            return None  # in place, so there is no shape to work out
        if op is torch.ops.aten.addmm.dtype_out:  # torch 2.11's meta kernel misreads its arguments
            return kwargs["out"]
        if op._opname == "index" and any(tensor.dtype == torch.bool for tensor in find_tensors(args[1])):
            self.add(Sync())  # the result's size depends on the mask
            masks = [i if i is None or i.dtype != torch.bool else self._values.read(i) for i in args[1]]
            return op(args[0], masks)
        return op(*args, **kwargs)


def active_counter() -> WorkCounter | None:
    """Return the innermost `WorkCounter` that is active, if any."""
    modes = reversed(_get_current_dispatch_mode_stack())
    return next((mode for mode in modes if isinstance(mode, WorkCounter)), None)


def _is_meta(device: Any) -> bool:
    return device is not None and torch.device(device).type == "meta"


def _is_composite(op: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        op.namespace == "aten"
        and has_kernel(op.name(), DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(op.name(), DispatchKey.CPU)
    )


def _tensor(data: Any, *, device: Any = None, requires_grad: bool = False, **options: Any) -> Tensor:
    """A stand-in for `torch.tensor` that builds a meta tensor on the CPU first.

    The real function would discard `data`, whose values the cost model has to track.
    """
    if torch.compiler.is_compiling() or not _is_meta(device):
        return _real_tensor(data, device=device, requires_grad=requires_grad, **options)
    return _real_tensor(data, device="cpu", **options).to(device).requires_grad_(requires_grad)


@contextmanager
def _meta_like_cuda() -> Iterator[None]:
    """Patch torch so that fused optimizers and `torch.tensor` treat the meta device as they do CUDA.

    Both check the device before they call any operator, so a dispatch mode alone cannot change them.
    """
    optimizers: Any = sys.modules["torch.optim.optimizer"]
    fused_devices = [*optimizers._get_fused_kernels_supported_devices(), "meta"]
    # Dynamo and `with torch.device(...)` cache tables of torch functions on first use. Build them now, so
    # that they hold the real `torch.tensor` and not the patched one.
    _device_constructors()
    get_torch_obj_rule_map()
    TorchInGraphFunctionVariable._get_handlers()
    with (
        patch.object(optimizers, "_get_fused_kernels_supported_devices", fused_devices.copy),
        patch.object(torch, "tensor", _tensor),
    ):
        yield
