"""Counts the GPU work of the local engine, which runs unchanged on the meta device.

A CUDA graph is counted once, when it is captured. Its replays differ only in how much of the KV cache they
read, so each replay repeats on the CPU just the integer operators that give attention its sequence lengths.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from padless.engines.interface import Request
from padless.engines.local.cuda_graphs import StepFn
from padless.engines.local.scheduler import Scheduler
from padless.model.heads import Policy
from padless.selftest.cost.counter import HostValues, WorkCounter
from padless.selftest.cost.learners import H100_MEMORY
from padless.selftest.cost.operators import Arguments, describe_kernel, find_tensors, named_arguments
from padless.selftest.cost.timing import H100, GraphCapture, GraphReplay, Kernel, Sync, TraceEntry

# A decode step's kernels are so short that the host's time to launch them matters. On an H100, compiling
# saved the host about 8 microseconds for each kernel that it fused away.
H100_WITH_HOST = replace(H100, host_launch_seconds=10e-6)
MAX_TRACKED_BYTES = 2**23  # enough for the block tables of a full batch


@dataclass(eq=False)
class ScriptedRequest(Request):
    """A request that ends after `length` tokens, as if it had sampled a stop token there.

    Unlike `max_new_tokens`, that length is hidden from the scheduler.
    """

    length: int = 0

    @property  # type: ignore[misc]
    def ended(self) -> bool:
        return len(self.ids) >= self.length

    @ended.setter
    def ended(self, _: bool) -> None:
        """Ignore what the engine sampled."""


class _HostOperator(NamedTuple):
    """An integer operator of a CUDA graph, on the CPU copies of its tensors."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: Arguments
    result: Tensor

    def run(self) -> None:
        self.result.copy_(self.op(*self.args, **self.kwargs))


class _StepValues(HostValues):
    """Tracks every small integer tensor, and makes up the values that depend on the weights.

    The engine keeps sampled tokens and attention's indices in one tensor, so neither can be left unknown.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tape: list[_HostOperator] | None = None  # during a capture: the operators so far

    def read(self, tensor: Tensor) -> Tensor:
        known = self.get(tensor)
        return _made_up(tensor) if known is None else known

    def track(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments, result: Any) -> None:
        if op.is_view:
            return
        is_known = all(self.get(tensor) is not None for tensor in find_tensors(args, kwargs))
        for tensor in find_tensors(result):
            storage = tensor.untyped_storage()
            if tensor.is_floating_point() or not tensor.is_meta or storage.nbytes() > MAX_TRACKED_BYTES:
                continue
            if storage not in self._copies:
                self._copies[storage] = UntypedStorage(storage.nbytes(), device="cpu")
            if not (is_known and tensor is result and self._repeat(op, args, kwargs, self.read(tensor))):
                self.read(tensor).copy_(_made_up(tensor))

    def _repeat(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments, result: Tensor) -> bool:
        """Run an operator on the CPU. Return False if it cannot run there, as with a made-up index."""
        args, kwargs = tree_map_only(Tensor, self.get, (args, kwargs))
        operator = _HostOperator(op, args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}), result)
        if "empty" in op._opname:
            return False
        try:
            operator.run()
        except (IndexError, RuntimeError):
            return False
        if self.tape is not None:
            self.tape.append(operator)
        return True


def _made_up(like: Tensor) -> Tensor:
    """Return values that differ between rows, so that no two requests sample the same tokens."""
    values = torch.arange(like.numel()).view(like.shape)
    return values < 0 if like.dtype == torch.bool else values.to(like.dtype)


def _operators_behind(tensors: list[Tensor], tape: list[_HostOperator]) -> list[_HostOperator]:
    """Return the operators of `tape` on which the values of `tensors` depend, in order."""
    needed, kept = {tensor.untyped_storage().data_ptr() for tensor in tensors}, []
    for operator in reversed(tape):
        if operator.result.untyped_storage().data_ptr() in needed:
            kept.append(operator)
            needed |= {x.untyped_storage().data_ptr() for x in find_tensors(operator.args, operator.kwargs)}
    return kept[::-1]


class GenerationCounter(WorkCounter):
    """A `WorkCounter` for the local engine. Give the engine's decoder `capture` to count its CUDA graphs.

    Each kernel's `part` is "prefill", "captures", or a part of a decode step: "attention" (with its writes to
    the KV cache), "sampling" (from the LM head to the next step's inputs) or "blocks" (the rest).
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: _StepValues = _StepValues()
        self.steps = self.replays = self.captures = self.preemptions = 0
        self.host_seconds = 0.0  # this machine's CPU time between a sync and the next forward pass
        self.skips_prefill = False  # to reach a decode step sooner
        self._part, self._phase = "blocks", ""
        self._attention_calls: list[tuple[OpOverload, Arguments, Any]] | None = None
        self._idle_since: float | None = None

    @contextmanager
    def watching(self, used_bytes: int) -> Iterator[None]:
        """Count the engine's work, on an H100 whose memory already holds `used_bytes`."""
        model_kwargs, hidden_states, schedule = (
            Policy.custom_attention_kwargs,
            Policy.hidden_states,
            Scheduler.schedule,
        )

        def label_attention(
            policy: Policy, tokens: Tensor, positions: Tensor, attend: Any, *more: Any
        ) -> Any:
            def labelled(*args: Any, **kwargs: Any) -> Any:
                with patch.object(self, "_part", "attention"):
                    return attend(*args, **kwargs)

            return model_kwargs(policy, tokens, positions, labelled, *more)

        def label_pass(policy: Policy, kwargs: Arguments, positions: Tensor) -> Tensor:
            self._end_idle()
            self._part, is_prefill = "blocks", not len(positions)
            if is_prefill and self.skips_prefill:
                return positions
            self.steps += not (is_prefill or self._phase or self._attention_calls is not None)
            with patch.object(self, "_phase", "prefill" if is_prefill else self._phase):
                hidden = hidden_states(policy, kwargs, positions)
            self._part = "sampling"
            return hidden

        def count_preemptions(scheduler: Scheduler, *args: Any) -> Any:
            before = set(scheduler.running)
            scheduled = schedule(scheduler, *args)
            self.preemptions += len(before.difference(scheduler.running))
            return scheduled

        memory: dict[str, Any] = {
            "mem_get_info": lambda *_: (H100_MEMORY - used_bytes, H100_MEMORY),
            **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: used_bytes),
            "max_memory_allocated": lambda *_: H100_MEMORY,  # the token budget lets an update fill it
            "graph_pool_handle": lambda: None,
        }
        with ExitStack() as undo:
            undo.enter_context(patch.multiple(torch.cuda, **memory))
            undo.enter_context(patch.object(Policy, "custom_attention_kwargs", label_attention))
            undo.enter_context(patch.object(Policy, "hidden_states", label_pass))
            undo.enter_context(patch.object(Scheduler, "schedule", count_preemptions))
            undo.enter_context(self)
            yield
            self._end_idle()

    def capture(self, step: StepFn, inputs: Tensor, pool: Any = None) -> StepFn:
        """A stand-in for `capture_graph`. It raises if the step syncs with the host, as a real one would."""
        self._end_idle()
        static_inputs, trace = inputs.clone(), self._trace
        with patch.object(self, "_phase", "captures"):
            step(static_inputs)  # the warm-up
        self._trace, self._values.tape, self._attention_calls = [], [], []
        try:
            output = step(static_inputs)
            entries, tape, calls = [e for _, e in self._trace], self._values.tape, self._attention_calls
        finally:
            self._trace, self._values.tape, self._attention_calls = trace, None, None
        if not all(isinstance(entry, Kernel) for entry in entries):
            raise RuntimeError("The decode step waits for the host, so a CUDA graph cannot capture it.")
        kernels = [entry for entry in entries if isinstance(entry, Kernel)]
        fixed = Counter(kernel for kernel in kernels if kernel.kind != "attention")
        attention = self._attention_of_replay(static_inputs, tape, calls)
        self.add(GraphCapture(sum(kernel.launches for kernel in kernels)))
        self.captures += 1

        def replay(inputs: Tensor) -> Tensor:
            self._end_idle()
            if inputs is not static_inputs:
                static_inputs.copy_(inputs)
            with _disable_current_modes():
                self.add(GraphReplay((*fixed.items(), *attention())))
            self.steps, self.replays = self.steps + 1, self.replays + 1
            return output

        return replay

    def _attention_of_replay(
        self, inputs: Tensor, tape: list[_HostOperator], calls: list[tuple[OpOverload, Arguments, Any]]
    ) -> Callable[[], list[tuple[Kernel, int]]]:
        """Return a function that gives a graph's attention kernels, for the current values of `inputs`."""

        def identify(tensor: Tensor) -> object:
            values = self._values.get(tensor)
            return tensor.shape, None if values is None else values.data_ptr()

        keys = [repr(tree_map_only(Tensor, identify, arguments)) for _, arguments, _ in calls]
        distinct, layers = dict(zip(keys, calls)), Counter(keys)  # most layers make the same call
        indices = map(self._values.get, find_tensors(inputs, [arguments for _, arguments, _ in calls]))
        operators = _operators_behind([values for values in indices if values is not None], tape)

        def attention() -> list[tuple[Kernel, int]]:
            for operator in operators:
                operator.run()
            kernels = ((describe_kernel(*call, self._values.get), layers[k]) for k, call in distinct.items())
            return [(replace(kernel, part="attention"), count) for kernel, count in kernels if kernel]

        return attention

    def add(self, entry: TraceEntry, stream: int | None = None) -> None:
        if isinstance(entry, Kernel):
            entry = replace(entry, part=self._phase or self._part)
        super().add(entry, stream)

    def _end_idle(self) -> None:
        if self._idle_since is not None:
            self.host_seconds += time.thread_time() - self._idle_since
        self._idle_since = None

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Arguments | None = None
    ) -> Any:
        was_idle, num_entries = self._idle_since is not None, len(self._trace)
        self._end_idle()  # the time to count an operator is not the engine's
        result = super().__torch_dispatch__(op, types, args, kwargs)
        added = [entry for _, entry in self._trace[num_entries:]]
        if added and self._attention_calls is not None and op._opname == "_flash_attention_forward":
            self._attention_calls.append((op, named_arguments(op, args, kwargs or {}), result))
        if was_idle or any(isinstance(entry, Sync) for entry in added):
            self._idle_since = time.thread_time()
        return result
