"""A custom operator through which a compiled block calls ordinary Python that the compiler does not trace.

Attention and recurrent layers depend on the sequence boundaries in a packed row, which differ in every
microbatch, and they read the keys, values and states that earlier microbatches cached. Behind this operator
they run in eager mode, under autograd. The compiler sees only shapes, so one compiled graph serves every
block and every microbatch.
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

from padless.kernels.block_forward import current_context

# The operator's autograd graph refers to its inputs and outputs, so Inductor must not write over them.
INDUCTOR_OPTIONS = {"allow_buffer_reuse": False, "inplace_buffers": False}
AUTOGRAD_KEYS = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"


class _Graph(NamedTuple):
    """The autograd graph of one eager function call in a compiled block, kept for the backward pass."""

    inputs: list[Tensor]  # those that need a gradient
    outputs: list[GradientEdge | None]


# A graph lives as long as its handle, a one-byte tensor that the compiled block saves for its backward pass.
# So where saved tensors are dropped, as under gradient checkpointing, the graph is dropped too.
_graphs = WeakKeyDictionary[torch.UntypedStorage, _Graph]()


def name_submodules(block: nn.Module) -> None:
    """Store on each submodule of a transformer block its name within the block, as `padless_path`.

    A custom operator cannot take a module as an argument, so it takes this name. The name is the same in all
    blocks of one architecture, which lets them share one compiled graph.
    """
    for path, module in block.named_modules():
        vars(module)["padless_path"] = path


def call_eagerly(
    function: Callable[..., Sequence[Tensor]],
    module: Any,
    inputs: Sequence[Tensor],
    like: Sequence[Tensor],
    *constants: Any,
) -> Sequence[Tensor]:
    """In a block that is being compiled, record an eager call of `function(module, inputs, *constants)`.

    `function` must be a module-level function, `module` None or a submodule of the block, and `constants`
    JSON values. The outputs get the shapes and dtypes of `like`. Outputs and input gradients are made
    contiguous, so pass each tensor transposed into its natural memory order to avoid a copy.
    """
    path, requires_grad = module and module.padless_path, [tensor.requires_grad for tensor in inputs]
    call = _encode_call(function.__module__, function.__name__, path, requires_grad, constants)
    *outputs, _handle = _call(call, list(inputs), [shape_only(tensor, tensor.shape) for tensor in like])
    return outputs


def shape_only(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return a one-element tensor expanded to `shape`, which only conveys a shape, a dtype and a device."""
    return like.new_empty([1] * len(shape), dtype=dtype).expand(*shape)


@torch.compiler.assume_constant_result
def _encode_call(*values: Any) -> str:
    return json.dumps(values)


@torch.library.custom_op("padless::call", mutates_args=())
def _call(call: str, inputs: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """The custom operator's forward pass: run an ordinary Python function eagerly, under autograd.

    `call` is a JSON string that names the function. Returns the function's outputs, and then a handle by
    which the backward pass finds the autograd graph.
    """
    python_module, name, path, requires_grad, constants = json.loads(call)
    context, handle = current_context.get(), inputs[0].new_empty(1, dtype=torch.uint8)
    assert context, "the operator runs only inside a block"
    module = None if path is None else context.block.get_submodule(path)
    # Override gradient checkpointing's saved-tensor hooks. Under those, the backward pass of each call of
    # this operator would recompute the entire block.
    with _enable_autograd(context.needs_gradient), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        leaves = [
            x.detach().requires_grad_(flag and context.needs_gradient)
            for x, flag in zip(inputs, requires_grad)
        ]
        outputs = getattr(sys.modules[python_module], name)(module, leaves, *constants)
        outputs = [output.to(template.dtype) for output, template in zip(outputs, like, strict=True)]
        edges = [get_gradient_edge(output) if output.requires_grad else None for output in outputs]
    _graphs[handle.untyped_storage()] = _Graph([leaf for leaf in leaves if leaf.requires_grad], edges)
    return [*_make_unaliased(outputs, inputs), handle]


@torch.library.custom_op("padless::call_backward", mutates_args=())
def _call_backward(handle: Tensor, gradients: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """The custom operator's backward pass: return the input gradients of an eagerly run function.

    `handle` identifies the autograd graph that the forward pass recorded.
    """
    inputs, outputs = _graphs.pop(handle.untyped_storage())
    wanted = [gradient for edge, gradient in zip(outputs, gradients) if edge]
    with _enable_autograd(False):
        torch.autograd.backward([edge for edge in outputs if edge], wanted)
    return _make_unaliased([torch.zeros_like(x) if x.grad is None else x.grad for x in inputs], gradients)


@_call.register_fake
def _(call: str, inputs: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in like), inputs[0].new_empty(1, dtype=torch.uint8)]


@_call_backward.register_fake
def _(handle: Tensor, gradients: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in like]


def _save_handle(ctx: Any, inputs: tuple[str, list[Tensor], list[Tensor]], output: list[Tensor]) -> None:
    call, tensors, like = inputs
    ctx.save_for_backward(output[-1])
    ctx.input_requires_grad, ctx.num_outputs = json.loads(call)[3], len(like)
    ctx.grad_specs = [(x.shape, x.dtype) for x, flag in zip(tensors, ctx.input_requires_grad) if flag]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[None, list[Tensor | None], list[None]]:
    (handle,) = ctx.saved_tensors
    like = [shape_only(handle, *spec) for spec in ctx.grad_specs]
    results = iter(_call_backward(handle, gradients[:-1], like))
    input_grads = [next(results) if flag else None for flag in ctx.input_requires_grad]
    return None, input_grads, [None] * ctx.num_outputs


_call.register_autograd(_backward, setup_context=_save_handle)


@contextmanager
def _enable_autograd(grad_enabled: bool) -> Iterator[None]:
    """Switch autograd back on inside a custom operator, where torch disables its dispatch keys."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.set_grad_enabled(grad_enabled):
        yield


def _make_unaliased(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors as a custom operator must: contiguous, with storage offset 0, and not aliased."""
    taken, fresh = {argument.untyped_storage() for argument in arguments}, []
    for result in (tensor.detach().contiguous() for tensor in results):
        is_shared = result.storage_offset() or result.untyped_storage() in taken
        fresh.append(result.clone() if is_shared else result)
        taken.add(fresh[-1].untyped_storage())
    return fresh
