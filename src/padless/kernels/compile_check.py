"""Compiles a model's blocks at start-up, and checks each against eager mode on the run's own weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median_low
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from padless.batch import Batch, Sequence
from padless.kernels.attention import Unsupported, failure_reason
from padless.kernels.block_forward import copy_mappings, original_forward
from padless.kernels.compile import Compiler, Difference, grad_mode_without_saving
from padless.kernels.kernel_checks import error_floor
from padless.layout.inputs import Layout
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.model.blocks import has_experts, transformer_blocks
from padless.model.limits import has_unknown_recurrence

if TYPE_CHECKING:
    from padless.parallel.fsdp import ParallelModel

# Inductor tunes a kernel for the size that it sees first, so the first pass is of a real size.
FIRST_TOKENS = {"cpu": 256, "cuda": 8192}
ROWS = 4  # in each batch of the check
MOE_SLACK = 3  # the factor on the tolerance for blocks with experts
SHORT_LENGTHS = 11, 19  # the first may compile a variant for few tokens. The second must compile nothing


def check_compiled(
    weights: "ParallelModel[Any]", layout: Layout, max_tokens: int | None, longest: int
) -> None:
    """Compile the blocks, and raise `Unsupported` if they differ from eager mode or would keep recompiling.

    This is collective, so a block's failure is raised only after all passes have ended.
    """
    module, device = weights.module, weights.ranks.device
    if not transformer_blocks(module):
        raise Unsupported("transformers names no blocks in this model")
    if has_unknown_recurrence(module.model.config):
        raise Unsupported("its recurrent layers loop over tokens, so each new length would compile it again")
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
        raise Unsupported("each new length would compile it again")


def _random_batch(length: int) -> Batch:
    """Return a batch of random rows of this length. The last is shorter, so that padded rows get a mask."""
    rng, lengths = np.random.default_rng(0), [length] * (ROWS - 1) + [max(2, length - 1)]
    return Batch.of([Sequence(rng.integers(0, 100, n, dtype=np.int32), n - 1)] for n in lengths)


class _ComparingCompiler:
    """Stands in for a model's `Compiler`. It runs each block both compiled and eagerly, and compares them."""

    enabled, reduce_logits = True, None  # the head is checked on its own first use

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.trains = compiler, compiler.trains
        self.reason: str | None = None  # of the first failure
        self._moe_differences: list[Difference] = []  # the largest of each block with experts, in this pass

    def block_forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        self.reason = self.reason or failure_reason(self._compare, block, args, kwargs, outputs)
        return outputs[0] if outputs else original_forward(block, *args, **kwargs)

    def check_moe_blocks(self) -> None:
        """Check the last pass's blocks with experts by their median error, and with a wider tolerance.

        Rounding sends a few tokens to other experts, which makes a single block's error large.
        """
        if self._moe_differences and not self.reason:
            self.reason = failure_reason(median_low(self._moe_differences).require_small, MOE_SLACK)
        self._moe_differences = []

    def _compare(self, block: nn.Module, args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> None:
        """Compare a block's output and gradients. Its compiled output is appended to `outputs`."""
        args = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args)
        # The surrounding pass saves nothing for backward, so these hooks switch saving back on.
        with _fill_zero_weights(block), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            expected = _output_and_gradients(
                original_forward(block, *args, **copy_mappings(kwargs)), block, args
            )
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
