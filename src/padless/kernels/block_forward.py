"""The `forward` that padless gives each transformer block: checkpointed, compiled, both or neither."""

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
# The keyword arguments through which a forward pass names its attention and its recurrences.
ATTENTION_KEY, RECURRENCE_KEY = "padless", "padless_recurrence"


class CompiledPass(NamedTuple):
    """A forward pass of the model whose blocks run compiled."""

    forward: Callable[..., Any]  # takes the block, and then the block's arguments
    needs_gradient: bool  # grad mode cannot say, since compiled scoring runs with gradients enabled


@dataclass
class BlockRun:
    """One run of one block's forward. Gradient checkpointing's second run is a new one."""

    block: Any
    attend: Any
    recurring: Any
    needs_gradient: bool
    recurrences: int = 0  # that it has called so far


compiled_pass: ContextVar[CompiledPass | None] = ContextVar("compiled_pass", default=None)
current_run: ContextVar[BlockRun | None] = ContextVar("current_run", default=None)


@contextmanager
def set_context_var(variable: ContextVar[T], value: T) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


def install_block_forward(block: nn.Module, number: int) -> None:
    # Not hooks, which gradient checkpointing would not run again. A deep copy binds a method anew.
    vars(block).update(padless_number=number, padless_checkpointed=False, forward=MethodType(_forward, block))


def original_forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _run_block(block: Any, compiled: CompiledPass | None, /, *args: Any, **kwargs: Any) -> Any:
    forward, needs_gradient = compiled or (original_forward, torch.is_grad_enabled())
    run = BlockRun(block, kwargs.get(ATTENTION_KEY), kwargs.pop(RECURRENCE_KEY, None), needs_gradient)
    with set_context_var(current_run, run):
        return forward(block, *args, **kwargs)


def copy_mappings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A block may write into a mapping that it is given, as Gemma 4's do with the keys that they share."""
    return {
        name: copy.copy(each) if isinstance(each, MutableMapping) else each for name, each in kwargs.items()
    }


def _forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # a block inside a block
        return original_forward(block, *args, **kwargs)
    compiled = compiled_pass.get()
    needs_gradient = compiled.needs_gradient if compiled else torch.is_grad_enabled()
    if not (block.padless_checkpointed and needs_gradient):
        return _run_block(block, compiled, *args, **kwargs)
    # The second run must find what the first one found, or the compiler would give it another graph.
    first, as_found = iter([kwargs]), copy_mappings(kwargs)

    def run(*args: Any) -> Any:
        return _run_block(block, compiled, *args, **next(first, as_found))

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
