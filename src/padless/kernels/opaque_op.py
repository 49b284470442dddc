"""Lets a compiled block call ordinary Python, as one operator that the compiler does not look into.

Attention and recurrences follow a microbatch's segments, which differ every time, and keep state between
passes. Behind this operator they run as they do in eager mode, under autograd. The compiler sees only
shapes, so one graph serves every block, length and plan.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from padless.kernels.block_forward import current_run

# The operator's autograd graph refers to its inputs and outputs, so Inductor must not write over them.
INDUCTOR_OPTIONS = {"allow_buffer_reuse": False, "inplace_buffers": False}
AUTOGRAD_KEYS = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"


class _Graph(NamedTuple):
    """What autograd recorded inside one call."""

    inputs: list[Tensor]  # those that need a gradient
    outputs: list[GradientEdge | None]


# Each lives as long as a one-byte tensor that the compiled block saves for its backward pass. So where saved
# tensors are dropped, as under gradient checkpointing, the graph goes too.
_graphs = WeakKeyDictionary[torch.UntypedStorage, _Graph]()


def name_submodules(block: nn.Module) -> None:
    """An operator takes no module, so it is told a path, which is the same in every block of a kind."""
    for path, part in block.named_modules():
        vars(part)["padless_path"] = path


def call_eagerly(
    function: Callable[..., Sequence[Tensor]],
    module: Any,
    inputs: Sequence[Tensor],
    like: Sequence[Tensor],
    *constants: Any,
) -> Sequence[Tensor]:
    """While a block is being compiled, stands for `function(module, inputs, *constants)`.

    `function` is a global of its file, `module` None or a part of the block, and `constants` JSON values. The
    outputs get the shapes and dtypes of `like`. They and the inputs' gradients are made contiguous, so
    transpose what is naturally not.
    """
    path, trained = module and module.padless_path, [each.requires_grad for each in inputs]
    call = _encoded(function.__module__, function.__name__, path, trained, constants)
    *outputs, _handle = _call(call, list(inputs), [shape_only(each, each.shape) for each in like])
    return outputs


def shape_only(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A tensor that takes no memory, and stands for its shape and dtype."""
    return like.new_empty([1] * len(shape), dtype=dtype).expand(*shape)


@torch.compiler.assume_constant_result
def _encoded(*values: Any) -> str:
    return json.dumps(values)


@torch.library.custom_op("padless::call", mutates_args=())
def _call(call: str, inputs: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    file, name, path, trained, constants = json.loads(call)
    run, handle = current_run.get(), inputs[0].new_empty(1, dtype=torch.uint8)
    assert run, "the operator runs only inside a block"
    module = None if path is None else run.block.get_submodule(path)
    # Under gradient checkpointing's own hooks, each inner backward pass would run the whole block again.
    with _autograd(run.needs_gradient), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        leaves = [x.detach().requires_grad_(each and run.needs_gradient) for x, each in zip(inputs, trained)]
        outputs = getattr(sys.modules[file], name)(module, leaves, *constants)
        outputs = [output.to(each.dtype) for output, each in zip(outputs, like, strict=True)]
        edges = [get_gradient_edge(each) if each.requires_grad else None for each in outputs]
    _graphs[handle.untyped_storage()] = _Graph([leaf for leaf in leaves if leaf.requires_grad], edges)
    return [*_fresh(outputs, inputs), handle]


@torch.library.custom_op("padless::call_backward", mutates_args=())
def _call_backward(handle: Tensor, gradients: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    inputs, outputs = _graphs.pop(handle.untyped_storage())
    wanted = [gradient for edge, gradient in zip(outputs, gradients) if edge]
    with _autograd(False):
        torch.autograd.backward([edge for edge in outputs if edge], wanted)
    return _fresh([torch.zeros_like(x) if x.grad is None else x.grad for x in inputs], gradients)


@_call.register_fake
def _(call: str, inputs: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [*(each.new_empty(each.shape) for each in like), inputs[0].new_empty(1, dtype=torch.uint8)]


@_call_backward.register_fake
def _(handle: Tensor, gradients: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in like]


def _save_handle(ctx: Any, inputs: tuple[str, list[Tensor], list[Tensor]], output: list[Tensor]) -> None:
    call, tensors, like = inputs
    ctx.save_for_backward(output[-1])
    ctx.trained, ctx.outputs = json.loads(call)[3], len(like)
    ctx.kinds = [(x.shape, x.dtype) for x, trained in zip(tensors, ctx.trained) if trained]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[None, list[Tensor | None], list[None]]:
    (handle,) = ctx.saved_tensors
    results = iter(_call_backward(handle, gradients[:-1], [shape_only(handle, *kind) for kind in ctx.kinds]))
    return None, [next(results) if trained else None for trained in ctx.trained], [None] * ctx.outputs


_call.register_autograd(_backward, setup_context=_save_handle)


@contextmanager
def _autograd(records: bool) -> Iterator[None]:
    """Torch runs an operator's own code with autograd switched off below the level of grad mode."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.set_grad_enabled(records):
        yield


def _fresh(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """As an operator must return them: contiguous, aligned, and sharing memory with nothing else."""
    taken, fresh = {each.untyped_storage() for each in arguments}, []
    for result in (each.detach().contiguous() for each in results):
        is_shared = result.storage_offset() or result.untyped_storage() in taken
        fresh.append(result.clone() if is_shared else result)
        taken.add(fresh[-1].untyped_storage())
    return fresh
