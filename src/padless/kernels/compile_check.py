"""The start-up check of compiled blocks: each against itself in eager mode, on the weights that will run."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only

from padless.batch import Batch, Sequence
from padless.kernels.attention import Unsupported, failure_reason
from padless.kernels.block_forward import copy_mappings, original_forward
from padless.kernels.compile import Compiler, Difference, fp32_norm, grad_mode_without_saving
from padless.layout.inputs import Layout
from padless.layout.microbatch import DENSE_LAYOUTS
from padless.model.blocks import has_experts, transformer_blocks
from padless.model.limits import has_unknown_recurrence
from padless.parallel.fsdp import ParallelModel

# Inductor tunes a kernel for the size that it sees first, so the first pass is of a real size.
FIRST_TOKENS = {"cpu": 256, "cuda": 8192}
ROWS = 4
ROOM_FOR_ROUTING = 3  # times the tolerance
SHORT_LENGTHS = 11, 19  # the first may compile a variant for few tokens. The second must compile nothing


def check_compiled(
    weights: ParallelModel[Any], layout: Layout, most_tokens: int | None, longest: int
) -> None:
    """Compiles the blocks. Collective, so a block's failure is raised only once all passes have ended."""
    module, device = weights.module, weights.ranks.device
    if not transformer_blocks(module):
        raise Unsupported("transformers names no blocks in this model")
    if has_unknown_recurrence(module.model.config):
        raise Unsupported("its recurrent layers loop over tokens, so each new length would compile it again")
    tokens = min(FIRST_TOKENS[device.type], most_tokens or longest)
    batches = [_random_batch(min(length, longest)) for length in (max(tokens // ROWS, 3), *SHORT_LENGTHS)]
    if layout.name in DENSE_LAYOUTS:  # one row, and rows that need no mask, get graphs of their own
        batches[1:1] = [batches[0].select(rows) for rows in ([0], [ROWS - 1], [0, 1])]
    compiler, graphs = module.compiler, []
    module.compiler = comparing = _Comparing(compiler)
    try:
        for batch in batches:
            with grad_mode_without_saving() if compiler.trains else torch.no_grad():
                module(layout(batch).to(device))
            comparing.judge_mixtures()
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    finally:
        module.compiler = compiler
        weights.release()
    if comparing.reason:
        raise Unsupported(comparing.reason)
    if graphs[-1] > graphs[-2]:
        raise Unsupported("each new length would compile it again")


def _random_batch(length: int) -> Batch:
    """The last row is shorter, so that padded rows get a mask."""
    rng, lengths = np.random.default_rng(0), [length] * (ROWS - 1) + [max(2, length - 1)]
    return Batch.of([Sequence(rng.integers(0, 100, n, dtype=np.int32), n - 1)] for n in lengths)


class _Comparing:
    """Stands in for a model's `Compiler`, and runs each block both ways."""

    enabled, reduce_logits = True, None  # the head is checked on its own first use

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.trains = compiler, compiler.trains
        self.reason: str | None = None  # of the first failure
        self._mixtures: list[Difference] = []  # the worst of each block with experts, in this pass

    def block_forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        self.reason = self.reason or failure_reason(self._compare, block, args, kwargs, outputs)
        return outputs[0] if outputs else original_forward(block, *args, **kwargs)

    def judge_mixtures(self) -> None:
        """By the median block and with more room, since rounding sends a few tokens to other experts."""
        if self._mixtures and not self.reason:
            self.reason = failure_reason(median_low(self._mixtures).require_small, ROOM_FOR_ROUTING)
        self._mixtures = []

    def _compare(self, block: nn.Module, args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> None:
        args = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), args)
        # The pass around this saves nothing for backward.
        with _without_zero_weights(block), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            expected = _with_gradients(original_forward(block, *args, **copy_mappings(kwargs)), block, args)
            outputs.append(self.compiler.block_forward(block, *args, **kwargs))
            actual = _with_gradients(outputs[0], block, args)
        dtype = torch.bfloat16 if any(each.itemsize == 2 for each in block.parameters()) else torch.float32
        # A gradient that is zero but for rounding, as a key's bias has, is measured against the others.
        floor = 0.01 * max(map(fp32_norm, expected[1:]), default=0)
        differences = [Difference.of("output", actual[0], expected[0], dtype)]
        differences += [
            Difference.of("gradient", *pair, dtype, floor) for pair in zip(actual[1:], expected[1:])
        ]
        if has_experts(block):
            self._mixtures.append(max(differences))
        else:
            for difference in differences:
                difference.require_small()


@contextmanager
def _without_zero_weights(block: nn.Module) -> Iterator[None]:
    """LoRA's B starts at zero, which would hide any fault in the adapter's output and in A's gradient."""
    zeros = [each.detach() for each in block.parameters() if each.requires_grad and not each.any()]
    try:
        for each in zeros:
            each.copy_(_pattern(each) / 50)
        yield
    finally:
        for each in zeros:
            each.zero_()


def _with_gradients(outputs: Any, block: nn.Module, args: Any) -> list[Tensor]:
    """The block's hidden states, and then the gradients of its inputs and weights that have one."""
    hidden = tree_leaves(outputs)[0]
    inputs = [x for x in (*args, *block.parameters()) if isinstance(x, Tensor) and x.requires_grad]
    if not (inputs and hidden.requires_grad):
        return [hidden]
    return [hidden, *torch.autograd.grad(hidden, inputs, _pattern(hidden), materialize_grads=True)]


def _pattern(like: Tensor) -> Tensor:
    """Values between -1 and 1, made on the device and without its random generator."""
    return torch.arange(like.numel(), device=like.device).view(like.shape).sin().to(like.dtype)
