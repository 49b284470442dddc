"""The LM head, fused with the reduction of its logits to one number for each token, such as a log-prob.

A *position* is a token at which logits are needed. Logits are computed a chunk of positions at a time, so the
`[positions, vocabulary]` matrix never exists in full. The gradient of each position's number with respect to
its logits is known in the forward pass, up to the factor that the loss gives that position. So three matmuls
serve any loss: one for the logits, and one each for the gradients of the hidden states and of the weight.

In shapes, P is the number of positions, p the number in one chunk, and V the size of the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul
from padless.parallel.device import value_for_device

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}  # logits in one matmul
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**26}  # logits in one block of eager fp32 work, to fit a CPU's cache

# A `[positions]` value, and a function that returns its gradient with respect to the logits.
FormulaResult = tuple[Tensor, Callable[[], Tensor]]
# Reduces fp32 `[positions, vocabulary]` log-probs, which it may overwrite, given those positions' targets.
Formula = Callable[[Tensor, Tensor], FormulaResult]


class LogitsFn(NamedTuple):
    """Specifies how each position's logits are reduced to one number, such as its target's log-prob.

    `formula` computes that number from the position's log-probs and its target.
    """

    formula: Formula
    targets: Callable[[slice], Tensor]  # returns the targets of a chunk of positions


def target_logprob(logprobs: Tensor, targets: Tensor) -> FormulaResult:
    """Return each position's log-prob of its target token, and a function for its gradient.

    `logprobs` is `[positions, vocabulary]` and `targets` is `[positions, 1]` token ids. The gradient is with
    respect to the logits.
    """

    def grad_fn() -> Tensor:
        if torch.compiler.is_compiling():  # a scatter would not fuse, and the logits would be stored in fp32
            is_target = torch.arange(logprobs.shape[1], device=targets.device) == targets
            return is_target.float() - logprobs.exp()
        return logprobs.exp_().neg_().scatter_add_(-1, targets, logprobs.new_ones(()).expand(targets.shape))

    return logprobs.gather(-1, targets)[:, 0], grad_fn


def make_logprob_fn(targets: Tensor) -> LogitsFn:
    """Return a `LogitsFn` that reduces each position's logits to the log-prob of its token in `targets`."""
    return LogitsFn(target_logprob, lambda chunk: targets[chunk, None])


@dataclass(frozen=True)
class FusedHead:
    """Runs a model's LM head in chunks. It holds no weights, only the model's logit scale and softcap."""

    scale: float = 1.0
    cap: float | None = None
    keeps_all_chunks: bool = False  # if false, the backward pass recomputes the logits of all chunks but one
    chunk_rows: int | None = None  # positions in a chunk. By default, what suits the device

    @classmethod
    def from_config(cls, config: Any) -> "FusedHead":
        """Guess the logit scale and softcap from a model's config. A check at start-up tests the guess."""
        scale = getattr(config, "logit_scale", None) or 1.0
        for divisor in ("logits_scaling", "logits_mup_width_multiplier"):
            scale /= getattr(config, divisor, None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, raw_logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Apply the logit scale, the softcap and the temperature to the LM head's raw output, in fp32."""
        if self.cap:
            return (raw_logits.float() * (self.scale / self.cap)).tanh_().mul_(self.cap / temperature)
        if self.scale == temperature:
            return raw_logits.float()
        return raw_logits.float() * (self.scale / temperature)

    def logprobs(self, linear: nn.Linear, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return the fp32 log-probs of `[positions]` target ids, from `[positions, hidden]` states."""
        return self.reduce(linear, hidden, make_logprob_fn(targets), temperature)

    def reduce(
        self,
        linear: nn.Linear,
        hidden: Tensor,
        logits_fn: LogitsFn,
        temperature: float,
        kernel: Any = None,
        rows: Any = None,
    ) -> Tensor:
        """Apply the LM head to `[positions, hidden]` states, and return one fp32 number for each position.

        `logits_fn` defines that number, such as a log-prob, and it is differentiable. `kernel` is a compiled
        replacement for `reduce_logits_in_blocks`. `rows` holds the trained rows of the head's weight matrix,
        if `lora.tokens` is set.
        """
        hidden = hidden.to(linear.weight.dtype)  # Mamba's hidden states stay in fp32
        delta_ids, delta_logits = (rows.ids, F.linear(hidden, rows.delta)) if rows else (None, None)
        kernel = kernel or reduce_logits_in_blocks
        reducer = _ChunkReducer(self, logits_fn, temperature, kernel, delta_ids, torch.is_grad_enabled())
        return _ChunkedReduction.apply(reducer, hidden, linear.weight, linear.bias, delta_logits)


def reduce_logits(
    raw_logits: Tensor,
    targets: Tensor,
    head: FusedHead,
    formula: Formula,
    temperature: float,
    needs_grad: bool,
) -> tuple[Tensor, Tensor | None]:
    """Reduce the LM head's `[positions, vocabulary]` output to one number per position, such as a log-prob.

    `formula` computes that number. Returns the numbers and, if `needs_grad`, their gradient with respect to
    `raw_logits`.
    """
    logits = head.logits(raw_logits, temperature)
    values, grad_fn = formula(logits.log_softmax(-1), targets)
    if not needs_grad:
        return values, None
    grad = grad_fn()
    if head.cap:
        grad = grad.mul_(1 - logits.mul_(temperature / head.cap).square_())
    if head.scale != temperature:
        grad = grad.mul_(head.scale / temperature)
    return values, grad.to(raw_logits.dtype)


def reduce_logits_in_blocks(
    raw_logits: Tensor, targets: Tensor, *settings: Any
) -> tuple[Tensor, Tensor | None]:
    """Run `reduce_logits` on a few positions at a time, to keep its fp32 temporaries small.

    The gradient is written over `raw_logits`.
    """
    size, values = rows_per_chunk(BLOCK_LOGITS, raw_logits.shape[1], raw_logits.device), []
    for block, block_targets in zip(raw_logits.split(size), targets.split(size)):
        block_values, grad = reduce_logits(block, block_targets, *settings)
        values.append(block_values)
        if grad is not None:
            block.copy_(grad)
    return torch.cat(values), None if grad is None else raw_logits


def rows_per_chunk(max_logits: dict[str, int], vocab_size: int, device: torch.device) -> int:
    """Return how many tokens' logits to compute at once.

    `max_logits` is the most elements that a `[tokens, vocabulary]` chunk may have, by device type.
    """
    return max(1, value_for_device(max_logits, device) // vocab_size)


class _ChunkReducer(NamedTuple):
    """Computes the logits of one chunk of tokens, and reduces them to one number (such as a log-prob) each.

    Its fields are the fused head's arguments that need no gradient.
    """

    head: FusedHead
    logits_fn: LogitsFn
    temperature: float
    kernel: Callable[..., tuple[Tensor, Any]]
    delta_ids: Tensor | None  # [K] the tokens whose rows of the head are trained beside a LoRA adapter
    needs_grad: bool

    def reduce(
        self, chunk: slice, hidden: Tensor, weight: Tensor, bias: Tensor | None, delta_logits: Tensor | None
    ) -> tuple[Tensor, Any]:
        raw_logits = matmul.linear(hidden[chunk], weight, bias)
        if delta_logits is not None and self.delta_ids is not None:
            raw_logits.index_add_(-1, self.delta_ids, delta_logits[chunk])
        settings = self.head, self.logits_fn.formula, self.temperature, self.needs_grad
        return self.kernel(raw_logits, self.logits_fn.targets(chunk), *settings)


class _ChunkedReduction(torch.autograd.Function):
    """The fused LM head's forward and backward pass. `inputs` are `hidden, weight, bias, delta_logits`.

    `delta_logits` is None, or a `[positions, K]` correction to the logits of the K tokens that `lora.tokens`
    trains. The output is one number per position, such as a log-prob. `d_hidden`, `d_logits` and `d_delta`
    are the gradients of that number with respect to the position's hidden state, logits and `delta_logits`.
    The backward pass multiplies them by the loss's gradient.
    """

    @staticmethod
    def forward(ctx: Any, reducer: _ChunkReducer, *inputs: Any) -> Tensor:
        hidden, weight, _, delta_logits = inputs
        size = reducer.head.chunk_rows or rows_per_chunk(CHUNK_LOGITS, len(weight), hidden.device)
        ctx.reducer = reducer
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        # The gradient from earlier microbatches, to add to in place. It is None in bf16 and under FSDP, where
        # each microbatch's gradient is moved to the fp32 master weights.
        ctx.weight_grad = weight.grad
        ctx.saved_d_logits = {}
        trains_head = any(ctx.needs_input_grad[2:4])
        values = torch.empty(len(hidden), device=hidden.device)
        d_hidden = torch.empty_like(hidden)
        d_delta = None if delta_logits is None else torch.empty_like(delta_logits)
        for chunk in reversed(ctx.chunks):  # so that the chunk which is always saved comes last, and is full
            values[chunk], d_logits = reducer.reduce(chunk, *inputs)
            if reducer.needs_grad:
                d_hidden[chunk] = matmul.linear(d_logits, weight.T)
                if d_delta is not None:
                    d_delta[chunk] = d_logits.index_select(-1, reducer.delta_ids)
                if trains_head and (reducer.head.keeps_all_chunks or chunk.start == 0):
                    ctx.saved_d_logits[chunk.start] = d_logits
            del d_logits
        ctx.save_for_backward(d_hidden, d_delta, *inputs)
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_delta, *inputs = ctx.saved_tensors
        hidden, weight, bias, _ = inputs
        trains_weight, trains_bias = ctx.needs_input_grad[2:4]

        def scale_rows(rows: Tensor, chunk: slice = slice(None)) -> Tensor:
            return torch.mul(rows[chunk], grad_output[chunk, None], out=torch.empty_like(rows[chunk]))

        grad_weight, grad_bias = ctx.weight_grad, None
        # One matmul accumulates in fp32 by itself. Several need an fp32 total, or each sum would be rounded.
        dtype = torch.float32 if len(ctx.chunks) > 1 else weight.dtype
        if trains_weight or trains_bias:
            for chunk in ctx.chunks:
                d_logits = ctx.saved_d_logits.pop(chunk.start, None)
                if d_logits is None:
                    _, d_logits = ctx.reducer.reduce(chunk, *inputs)
                if trains_weight:
                    grad_weight = matmul.weight_gradient(
                        d_logits, scale_rows(hidden, chunk), grad_weight, dtype
                    )
                if trains_bias:
                    chunk_grad = (grad_output[chunk].to(d_logits.dtype) @ d_logits).float()
                    grad_bias = chunk_grad if grad_bias is None else grad_bias + chunk_grad
                del d_logits
        if trains_weight and grad_weight is None:  # FSDP needs a gradient even from a pass with no positions
            grad_weight = torch.zeros_like(weight)
        if trains_bias and grad_bias is None:
            grad_bias = torch.zeros_like(bias)
        if ctx.weight_grad is not None:  # the gradient has been added to `weight.grad` in place
            grad_weight = None
        grad_delta = None if d_delta is None else scale_rows(d_delta)
        return None, scale_rows(d_hidden), grad_weight, grad_bias, grad_delta


class UnfusedReduction(torch.autograd.Function):
    """Reduces full `[positions, vocabulary]` logits to one number per position, such as a log-prob.

    It is used in place of the fused LM head, which never holds all logits at once.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, logits_fn: LogitsFn) -> Tensor:
        values, ctx.logits_grad_fn = logits_fn.formula(logits.log_softmax(-1), logits_fn.targets(slice(None)))
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.logits_grad_fn().mul_(grad_output[:, None]), None
