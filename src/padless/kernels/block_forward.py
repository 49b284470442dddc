"""The `forward` that padless installs on each transformer block. It may checkpoint and compile the block."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")
# The keyword arguments through which a forward pass hands its `AttentionFn` and its `RecurrenceBackend` down
# to the blocks. The first is also the name of padless's attention in transformers' `AttentionInterface`.
ATTENTION_KEY, RECURRENCE_KEY = "padless", "padless_recurrence"


@dataclass
class BlockSettings:
    """A transformer block's index, and whether it is checkpointed. Stored as `block.padless_settings`."""

    index: int  # among the model's blocks
    checkpointed: bool = False


class CompiledPass(NamedTuple):
    """The compiled function that the transformer blocks should run in the model's current forward pass."""

    forward: Callable[..., Any]  # takes the block, and then the block's arguments
    needs_gradient: bool  # grad mode cannot tell, since compiled scoring runs with gradients enabled


@dataclass
class BlockContext:
    """What attention and recurrent layers need to know during one call of their transformer block.

    Recomputation under gradient checkpointing is a new call, and gets a new context.
    """

    block: Any
    attention_fn: Any  # an `AttentionFn`, or None under transformers' own attention
    recurrence: Any  # a `RecurrenceBackend`, or None
    needs_gradient: bool
    num_recurrences: int = 0  # the convolutions and scans that the block has called so far


compiled_pass: ContextVar[CompiledPass | None] = ContextVar("compiled_pass", default=None)
current_context: ContextVar[BlockContext | None] = ContextVar("current_context", default=None)


@contextmanager
def set_context_var(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def install_block_forward(block: nn.Module, index: int) -> None:
    """Replace the `forward` of transformer block `index` with one that can checkpoint and compile it."""
    # Replace `forward`, because hooks would not run again in gradient checkpointing's recomputation. As a
    # bound method, it follows the block through `copy.deepcopy`.
    vars(block).update(padless_settings=BlockSettings(index), forward=MethodType(_forward, block))


def enable_checkpointing(block: Any) -> None:
    """Make a block recompute its activations in the backward pass. Call `install_block_forward` first."""
    block.padless_settings.checkpointed = True


def original_forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the `forward` that the block's class defines."""
    return type(block).forward(block, *args, **kwargs)


def copy_mappings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a block's keyword arguments with a shallow copy of each dict-like value among them.

    A block may write into such a dict: Gemma 4's blocks store attention keys there for later layers to reuse.
    """
    return {
        name: copy.copy(value) if isinstance(value, MutableMapping) else value
        for name, value in kwargs.items()
    }


def _forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # this block is nested in the one being compiled
        return original_forward(block, *args, **kwargs)
    compiled = compiled_pass.get()
    needs_gradient = compiled.needs_gradient if compiled else torch.is_grad_enabled()
    if not (block.padless_settings.checkpointed and needs_gradient):
        return _run_block(block, compiled, *args, **kwargs)
    # A block may write into dict arguments. Its recomputation must get them as they were before the first
    # call, or it would build a different autograd graph.
    first_call, recomputation = iter([kwargs]), copy_mappings(kwargs)

    def run(*args: Any) -> Any:
        return _run_block(block, compiled, *args, **next(first_call, recomputation))

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _run_block(block: Any, compiled: CompiledPass | None, /, *args: Any, **kwargs: Any) -> Any:
    forward, needs_gradient = compiled or (original_forward, torch.is_grad_enabled())
    context = BlockContext(block, kwargs.get(ATTENTION_KEY), kwargs.pop(RECURRENCE_KEY, None), needs_gradient)
    with set_context_var(current_context, context):
        return forward(block, *args, **kwargs)
