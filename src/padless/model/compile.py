"""Applies `torch.compile` to each transformer block, to the LM head's reduction of logits, and to sampling.

The reduction turns a chunk of logits into per-token values, such as log-probs. The compiled code is compared
with eager mode before it is used: the blocks at start-up on the run's own weights, and each kind of reduction
when it is first used. Generation runs the same compiled blocks as training, and has a check of its own.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from statistics import median_low
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from padless.batch import Batch, Sequence
from padless.kernels.attention import Unsupported, failure_reason
from padless.kernels.block_forward import ATTENTION_KEY, copy_mappings, original_forward
from padless.kernels.fused_head import CHUNK_LOGITS, reduce_logits, reduce_logits_in_blocks, rows_per_chunk
from padless.kernels.kernel_checks import TOLERANCE, error_floor, random_tensors, relative_error
from padless.kernels.opaque_op import INDUCTOR_OPTIONS, name_submodules
from padless.layout.inputs import Layout
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.model.blocks import has_experts, transformer_blocks
from padless.model.limits import has_unknown_recurrence

if TYPE_CHECKING:
    from padless.model.fsdp import ParallelModel

COMPILE_OPTIONS = INDUCTOR_OPTIONS | {
    # Round wherever eager mode does, so that the compiled policy's log-probs stay close to those of
    # generation and of a reference model.
    "emulate_precision_casts": True,
    # Otherwise Inductor picks a norm's backward kernel by the number of tokens, so a short microbatch would
    # recompile.
    "triton.mix_order_reduction_non_strict_mode": True,
}
DYNAMO_CONFIG = {
    "specialize_float": True,  # a norm's epsilon and attention's scale are constants
    "skip_fsdp_guards": False,  # or switching a sharded model's adapters off would go unnoticed
    "skip_nnmodule_hook_guards": False,  # or a policy could run its critic's graph, which has no router loss
    "recompile_limit": 256,  # every kind of block, of every model and run of a sweep, counts against it
}
# The time that compiling saves an H100 per block and update, measured by benchmarks/gpu_time.py. The first
# number is per element of the hidden states. The second is the minimum: the host's time to launch about 130
# kernels.
SECONDS_SAVED_PER_ELEMENT, SECONDS_SAVED_ON_THE_HOST = 0.45e-9, 1e-3
# The same for one decode step, counted by benchmarks/gpu_cost.py: 45 fewer kernels of about 2.5 microseconds.
SECONDS_SAVED_PER_DECODE_STEP = 1e-4
SECONDS_TO_COMPILE = 30  # on an H100, entire processes that compiled with an empty cache took 33 to 42 s

# Inductor tunes a kernel for the size that it sees first, so the checks start with realistic sizes.
PROBE_ROWS = 1024  # positions in the head's check
FIRST_TOKENS = {"cpu": 256, "cuda": 8192}  # tokens in the first batch of the blocks' check
ROWS = 4  # rows in each batch of that check
SHORT_LENGTHS = 11, 19  # the first may compile a variant for few tokens. The second must compile nothing
MOE_SLACK = 3  # the factor on the tolerance for blocks with experts


def is_worth_compiling(config: Any, updates: int, tokens: float, decode_steps: float = 0) -> bool:
    """Return whether compiling is estimated to save a GPU more time than it takes.

    The run makes `updates` optimizer steps, each over `tokens` tokens on every rank, and runs the model
    `decode_steps` times to generate.
    """
    text = config.get_text_config()
    saved_per_update = max(tokens * text.hidden_size * SECONDS_SAVED_PER_ELEMENT, SECONDS_SAVED_ON_THE_HOST)
    saved_per_block = updates * saved_per_update + decode_steps * SECONDS_SAVED_PER_DECODE_STEP
    return getattr(text, "num_hidden_layers", 0) * saved_per_block > SECONDS_TO_COMPILE


class Compiler:
    """Holds one model's compiled functions, such as its blocks' forward and its reduction of logits.

    Deep copies of the model share one `Compiler`.
    """

    def __init__(self, model: nn.Module, backend: Any = "inductor", checks_head: bool = True) -> None:
        for block in transformer_blocks(model):
            name_submodules(block)
        self.enabled = True
        self.trains = any(parameter.requires_grad for parameter in model.parameters())
        self.compile = cache(partial(_compile, backend=backend))  # returns a function's compiled version
        self._block, self._reduce_logits = self.compile(original_forward), self.compile(reduce_logits)
        self._checks_head = checks_head
        self.head_failures: dict[Any, str | None] = {}  # for each checked setting of the head, why it failed

    def __deepcopy__(self, _: object) -> "Compiler":
        return self

    def block_forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run a block's compiled forward."""
        # Under LoRA the first block's input needs no gradient, unlike the other blocks' inputs. Requiring one
        # anyway lets all blocks share a compiled graph.
        is_first = self.trains and args and torch.is_grad_enabled() and not args[0].requires_grad
        if is_first and any(parameter.requires_grad for parameter in block.parameters()):
            args = args[0].detach().requires_grad_(), *args[1:]
        if ATTENTION_KEY in kwargs:
            # The attention function runs outside the graph, which finds it in the block's context. Hiding its
            # type from the compiler lets training and generation share the graph.
            kwargs[ATTENTION_KEY] = True
        return self._block(block, *args, **kwargs)

    def reduce_logits(
        self, raw_logits: Tensor, targets: Tensor, grad_output: Tensor | None, *settings: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Reduce a chunk of logits to per-token values, such as log-probs, with the compiled kernel.

        `settings` are the reduction's other arguments. The first time that they have a new value, the kernel
        is compared with eager mode. If the results differ, calls with that value run eagerly.
        """
        if self._checks_head and settings not in self.head_failures:
            reason = failure_reason(self._check_head, raw_logits, targets, grad_output, settings)
            self.head_failures[settings] = reason
            if reason:
                logging.getLogger(__name__).warning(f"The head runs eagerly, because when compiled {reason}.")
        if len(raw_logits) == 1 or self.head_failures.get(settings):  # one row would compile again
            return reduce_logits_in_blocks(raw_logits, targets, grad_output, *settings)
        return self._reduce_compiled(raw_logits, targets, grad_output, settings)

    def _reduce_compiled(
        self, raw_logits: Tensor, targets: Tensor, grad_output: Tensor | None, settings: Any
    ) -> Any:
        # Detach the inputs, or torch.compile would recompile whenever they are views of a different tensor.
        raw_logits = raw_logits.detach()
        targets = targets.clone() if targets.storage_offset() else targets.detach()
        if grad_output is not None:
            grad_output = grad_output.clone(memory_format=torch.contiguous_format)
            torch._dynamo.mark_static(grad_output, 1)
        for tensor in (raw_logits, targets):
            torch._dynamo.mark_static(tensor, 1)
        return self._reduce_logits(raw_logits, targets, grad_output, *settings)

    def _check_head(
        self, raw_logits: Tensor, targets: Tensor, grad_output: Tensor | None, settings: Any
    ) -> None:
        """Check that the compiled reduction of logits matches eager mode.

        The check uses random logits, because the first real call may come from the dummy batch that measures
        memory, whose logits can be all zero.
        """
        count = max(2, min(PROBE_ROWS, rows_per_chunk(CHUNK_LOGITS, raw_logits.shape[1], raw_logits.device)))
        left, right = (x.to(raw_logits) for x in random_tensors((count, 8), (8, raw_logits.shape[1])))
        targets = targets[torch.arange(count, device=targets.device) % len(targets)]
        if grad_output is not None:
            grad_output = random_tensors((count, 2))[0].to(grad_output)
        actual = self._reduce_compiled(left @ right, targets, grad_output, settings)
        expected = reduce_logits_in_blocks(left @ right, targets, grad_output, *settings)
        for compiled, eager in zip(actual, expected):
            if eager is not None:
                Difference.measure("result", compiled, eager, raw_logits.dtype).require_small()


def call_compiled(compiler: Compiler | None, function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Return `function(*args)`, compiled if there is a `compiler`. The first argument must be a tensor.

    If that tensor has a dimension of size 1, the call is eager, or torch.compile would compile again.
    """
    if not compiler or 1 in args[0].shape:
        return function(*args)
    # Detach the inputs, or torch.compile would recompile whenever they are views of a different tensor.
    return compiler.compile(function)(*(x.detach() if isinstance(x, Tensor) else x for x in args))


def keep_sizes_static(tensor: Tensor, *dims: int) -> None:
    """In a function that is being compiled, make these sizes constants, which gives faster kernels."""
    if torch.compiler.is_compiling():
        for dim in dims:
            torch._dynamo.mark_static(tensor, dim)


class Difference(NamedTuple):
    """The relative error of a compiled result against eager mode's. Instances are ordered by that error."""

    error: float
    what: str  # names the result in a message
    tolerance: float

    @classmethod
    def measure(
        cls, what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype, floor: float = 0
    ) -> "Difference":
        return cls(relative_error(actual, expected, floor), what, TOLERANCE[dtype])

    def require_small(self, slack: float = 1) -> None:
        """Raise `Unsupported` if the error exceeds `slack` times the tolerance."""
        if self.error > slack * self.tolerance:
            raise Unsupported(f"its {self.what} differs from eager mode's by {self.error:.1%}")


@contextmanager
def grad_mode_without_saving() -> Iterator[None]:
    """Enable gradients but save no activations, so that inference runs the same kernels as training.

    Under `no_grad`, torch.compile would build other kernels, which round differently. In bf16 that is enough
    to put the importance ratio of an unchanged policy outside GSPO's clip range.
    """
    with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        yield


def _compile(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """Compile a function as one graph with dynamic shapes, under padless's Dynamo and Inductor settings."""
    # Slow to import, and only a run that compiles needs them.
    import torch._dynamo.config
    import torch._inductor
    import torch.fx.experimental._config as shapes

    # transformers' MoE layers look up torch's version through an `lru_cache`, which is safe to trace.
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
    # Hide a warning meant for Inductor's developers, which the LM head triggers when it gets few tokens.
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
    known = torch._inductor.list_options()  # the supported versions of torch differ
    options: dict[str, Any] = {name: value for name, value in COMPILE_OPTIONS.items() if name in known}
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True, options=options)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Turn off duck sizing, or a first sequence length that happened to equal the head dimension would be
        # assumed always to equal it.
        with torch._dynamo.config.patch(DYNAMO_CONFIG), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call


def check_compiled(
    weights: "ParallelModel[Any]", layout: Layout, max_tokens: int | None, longest: int
) -> None:
    """Compile the blocks, and raise `Unsupported` if they differ from eager mode or would keep recompiling.

    All ranks must call it. A rank that finds a difference still finishes every test batch before it raises,
    so that the other ranks do not hang.
    """
    module, device = weights.module, weights.ranks.device
    if not transformer_blocks(module):
        raise Unsupported("the model's class lists no transformer blocks in `_no_split_modules`")
    if has_unknown_recurrence(module.model.config):
        raise Unsupported(
            "the model's recurrent layers loop over tokens, so it would be recompiled for each new length "
            "of input"
        )
    tokens = min(FIRST_TOKENS[device.type], max_tokens or longest)
    batches = [_random_batch(min(length, longest)) for length in (max(tokens // ROWS, 3), *SHORT_LENGTHS)]
    if layout.name in DENSE_LAYOUTS:  # one row, and rows that need no mask, get graphs of their own
        batches[1:1] = [batches[0].select(rows) for rows in ([0], [ROWS - 1], [0, 1])]
    compiler, graph_counts = module.compiler, []
    module.compiler = comparing = _ComparingCompiler(compiler)
    try:
        for batch in batches:
            with grad_mode_without_saving() if compiler.trains else torch.no_grad():
                module(layout(batch).to(device))
            comparing.check_moe_blocks()
            graph_counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    finally:
        module.compiler = compiler
        weights.release()
    if comparing.reason:
        raise Unsupported(comparing.reason)
    if graph_counts[-1] > graph_counts[-2]:
        raise Unsupported("the model would be recompiled for each new length of input")


def _random_batch(length: int) -> Batch:
    """Return a few random sequences of `length` tokens.

    The last is one token shorter, so that a padded layout needs an attention mask.
    """
    rng, lengths = np.random.default_rng(0), [length] * (ROWS - 1) + [max(2, length - 1)]
    return Batch.of([Sequence(rng.integers(0, 100, n), n - 1)] for n in lengths)


class _ComparingCompiler:
    """Stands in for a model's `Compiler`. It runs each block both compiled and eagerly, and compares them."""

    enabled, reduce_logits = True, None  # the head is checked on its own first use

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.trains = compiler, compiler.trains
        self.reason: str | None = None  # why the first block that failed did
        self._moe_differences: list[Difference] = []  # the largest of each block with experts, in this pass

    def block_forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        self.reason = self.reason or failure_reason(self._compare, block, args, kwargs, outputs)
        return outputs[0] if outputs else original_forward(block, *args, **kwargs)

    def check_moe_blocks(self) -> None:
        """Check the MoE blocks of the latest forward pass by their median error against eager mode.

        Rounding sends a few tokens to other experts, which can make a single block's error large. The
        tolerance is also wider than for dense blocks.
        """
        if self._moe_differences and not self.reason:
            self.reason = failure_reason(median_low(self._moe_differences).require_small, MOE_SLACK)
        self._moe_differences = []

    def _compare(self, block: nn.Module, args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> None:
        """Run a block compiled and eagerly, and compare the outputs and the gradients.

        The compiled output is appended to `outputs`.
        """
        args = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args)
        # The caller runs under `grad_mode_without_saving`, so these hooks turn the saving of activations back
        # on.
        with _fill_zero_weights(block), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            eager = original_forward(block, *args, **copy_mappings(kwargs))
            expected = _output_and_gradients(eager, block, args)
            outputs.append(self.compiler.block_forward(block, *args, **kwargs))
            actual = _output_and_gradients(outputs[0], block, args)
        dtype = torch.bfloat16 if any(p.itemsize == 2 for p in block.parameters()) else torch.float32
        floor = error_floor(expected[1:])
        differences = [Difference.measure("output", actual[0], expected[0], dtype)]
        differences += [
            Difference.measure("gradient", *pair, dtype, floor) for pair in zip(actual[1:], expected[1:])
        ]
        if has_experts(block):
            self._moe_differences.append(max(differences))
        else:
            for difference in differences:
                difference.require_small()


@contextmanager
def _fill_zero_weights(block: nn.Module) -> Iterator[None]:
    """Temporarily fill the block's trained weights that are all zero with small values.

    LoRA's B starts at zero, which would hide any fault in the adapter's output and in A's gradient.
    """
    zeros = [p.detach() for p in block.parameters() if p.requires_grad and not p.any()]
    try:
        for weight in zeros:
            weight.copy_(_pattern_like(weight) / 50)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _output_and_gradients(outputs: Any, block: nn.Module, args: Any) -> list[Tensor]:
    """Return the block's output hidden states, followed by the gradients of its inputs and weights."""
    hidden = tree_leaves(outputs)[0]
    inputs = [x for x in (*args, *block.parameters()) if isinstance(x, Tensor) and x.requires_grad]
    if not (inputs and hidden.requires_grad):
        return [hidden]
    return [hidden, *torch.autograd.grad(hidden, inputs, _pattern_like(hidden), materialize_grads=True)]


def _pattern_like(like: Tensor) -> Tensor:
    """Return varied values between -1 and 1, shaped as `like`, without using a random generator."""
    return torch.arange(like.numel(), device=like.device).view(like.shape).sin().to(like.dtype)
