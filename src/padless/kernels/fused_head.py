"""The LM head, fused with the reduction of its logits to one number for each token, such as a log-prob.

A *position* is a token at which logits are needed. Logits are computed a chunk of positions at a time, so the
`[positions, vocabulary]` matrix never exists in full. The gradient of each position's number with respect to
its logits is known in the forward pass, up to the factor that the loss gives that position. So three matmuls
serve any loss: one for the logits, and one each for the gradients of the hidden states and of the weight.

With the entropy, a position has two numbers, and the loss gives each its own factor. The gradient of the
logits then waits for the backward pass, and the forward pass saves the logits in its place.

In shapes, P is the number of positions, p the number in one chunk, and V the size of the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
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
# `(temperature, count)` for each run of consecutive positions. It has several if a microbatch mixes them.
Temperatures = list[tuple[float, int]]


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
        return self.reduce(linear, hidden, make_logprob_fn(targets), [(temperature, len(hidden))])

    def reduce(
        self,
        linear: nn.Linear,
        hidden: Tensor,
        logits_fn: LogitsFn,
        temperatures: Temperatures,
        with_entropy: bool = False,
        kernel: Any = None,
        rows: Any = None,
    ) -> Tensor:
        """Apply the LM head to `[positions, hidden]` states, and return one fp32 number for each position.

        `logits_fn` defines that number, such as a log-prob, and it is differentiable. `with_entropy` adds the
        entropy, so that the result is `[positions, 2]`. `kernel` is a compiled replacement for
        `reduce_logits_in_blocks`. `rows` holds the trained rows of the head's weight matrix, if `lora.tokens`
        is set.
        """
        hidden = hidden.to(linear.weight.dtype)  # Mamba's hidden states stay in fp32
        delta_ids, delta_logits = (rows.ids, F.linear(hidden, rows.delta)) if rows else (None, None)
        size = self.chunk_rows or rows_per_chunk(CHUNK_LOGITS, len(linear.weight), hidden.device)
        chunks, kernel = _split_positions(temperatures, size), kernel or reduce_logits_in_blocks
        reducer = _Reducer(self, logits_fn, chunks, with_entropy, torch.is_grad_enabled(), kernel, delta_ids)
        return _ChunkedReduction.apply(reducer, hidden, linear.weight, linear.bias, delta_logits)


def reduce_unfused(
    logits: Tensor, logits_fn: LogitsFn, temperatures: Temperatures, with_entropy: bool = False
) -> Tensor:
    """Do as `FusedHead.reduce`, from the full `[positions, vocabulary]` logits, which it may overwrite."""
    chunks = _split_positions(temperatures, max(1, len(logits)))
    needs_grad, kernel = torch.is_grad_enabled(), reduce_logits_in_blocks
    reducer = _Reducer(FusedHead(), logits_fn, chunks, with_entropy, needs_grad, kernel)
    return _UnfusedReduction.apply(reducer, logits)


def reduce_logits(
    raw_logits: Tensor,
    targets: Tensor,
    grad_output: Tensor | None,
    head: FusedHead,
    formula: Formula,
    temperature: float,
    needs_grad: bool,
    with_entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    """Reduce the LM head's `[positions, vocabulary]` output to one number per position, such as a log-prob.

    `formula` computes that number. Returns the numbers and, if `needs_grad`, their gradient with respect to
    `raw_logits`.

    `with_entropy` makes the numbers `[positions, 2]`, with the entropy second. The gradient is then the
    loss's, and needs `grad_output`, which is the loss's gradient with respect to those numbers.
    """
    logits = head.logits(raw_logits, temperature)
    logprobs = logits.log_softmax(-1)
    if with_entropy:
        entropy, entropy_grad_fn = _entropy(logprobs)  # first, since `formula` may overwrite the log-probs
    values, grad_fn = formula(logprobs, targets)
    if with_entropy:
        values = torch.stack([values, entropy], -1)
    if not needs_grad:
        return values, None
    grad = grad_fn()
    if grad_output is not None:
        grad = grad.mul_(grad_output[:, :1]).addcmul_(entropy_grad_fn(), grad_output[:, 1:])
    if head.cap:
        grad = grad.mul_(1 - logits.mul_(temperature / head.cap).square_())
    if head.scale != temperature:
        grad = grad.mul_(head.scale / temperature)
    return values, grad.to(raw_logits.dtype)


def _entropy(logprobs: Tensor) -> FormulaResult:
    """Return each row's entropy, and a function for its gradient. It overwrites nothing."""
    probabilities = logprobs.exp()
    # The clamp keeps a token that the model masks with a logit of -inf from giving 0 x inf.
    terms = logprobs.clamp(min=torch.finfo(logprobs.dtype).min).mul_(probabilities)
    entropy = -terms.sum(-1)
    return entropy, lambda: terms.addcmul_(probabilities, entropy[:, None]).neg_()


def reduce_logits_in_blocks(
    raw_logits: Tensor, targets: Tensor, grad_output: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor | None]:
    """Run `reduce_logits` on a few positions at a time, to keep its fp32 temporaries small.

    The gradient is written over `raw_logits`.
    """
    *_, with_entropy = settings  # which doubles the temporaries, so its blocks are half the size
    size = rows_per_chunk(BLOCK_LOGITS, raw_logits.shape[1] * (1 + with_entropy), raw_logits.device)
    values = []
    for start in range(0, len(raw_logits), size):
        block = slice(start, start + size)
        block_grad_output = None if grad_output is None else grad_output[block]
        block_values, grad = reduce_logits(raw_logits[block], targets[block], block_grad_output, *settings)
        values.append(block_values)
        if grad is not None:
            raw_logits[block] = grad
    return torch.cat(values), None if grad is None else raw_logits


def rows_per_chunk(max_logits: dict[str, int], vocab_size: int, device: torch.device) -> int:
    """Return how many tokens' logits to compute at once.

    `max_logits` is the most elements that a `[tokens, vocabulary]` chunk may have, by device type.
    """
    return max(1, value_for_device(max_logits, device) // vocab_size)


class _Chunk(NamedTuple):
    """Consecutive positions whose logits are computed together, at one temperature."""

    positions: slice
    temperature: float


def _split_positions(temperatures: Temperatures, size: int) -> list[_Chunk]:
    chunks, stop = [], 0
    for temperature, runs in groupby(temperatures, key=lambda run: run[0]):
        start, stop = stop, stop + sum(count for _, count in runs)
        chunks += [_Chunk(slice(i, min(i + size, stop)), temperature) for i in range(start, stop, size)]
    return chunks


class _Reducer(NamedTuple):
    """Computes the logits of one chunk of tokens, and reduces them to one number (such as a log-prob) each.

    Its fields are the head's arguments that need no gradient.
    """

    head: FusedHead
    logits_fn: LogitsFn
    chunks: list[_Chunk]
    with_entropy: bool
    needs_grad: bool
    kernel: Callable[..., tuple[Tensor, Any]]
    delta_ids: Tensor | None = None  # [K] the tokens whose rows of the head are trained beside a LoRA adapter

    def new_values(self, like: Tensor) -> Tensor:
        """Return an empty fp32 tensor for the results of all positions, of which `like` has one row each."""
        return torch.empty((len(like), 2) if self.with_entropy else len(like), device=like.device)

    def raw_logits(
        self, chunk: _Chunk, hidden: Tensor, weight: Tensor, bias: Tensor | None, delta_logits: Tensor | None
    ) -> Tensor:
        raw_logits = matmul.linear(hidden[chunk.positions], weight, bias)
        if delta_logits is not None and self.delta_ids is not None:
            raw_logits.index_add_(-1, self.delta_ids, delta_logits[chunk.positions])
        return raw_logits

    def reduce(
        self, chunk: _Chunk, raw_logits: Tensor, grad_output: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Return the chunk's numbers, and `d_logits` if it is needed and can be known yet."""
        needs_grad = self.needs_grad and (grad_output is not None or not self.with_entropy)
        settings = self.head, self.logits_fn.formula, chunk.temperature, needs_grad, self.with_entropy
        grad_output = None if grad_output is None else grad_output[chunk.positions]
        return self.kernel(raw_logits, self.logits_fn.targets(chunk.positions), grad_output, *settings)

    def backward_to_inputs(
        self, chunk: _Chunk, d_logits: Tensor, weight: Tensor, d_hidden: Tensor, d_delta: Tensor | None
    ) -> None:
        """Fill the chunk's rows of `d_hidden` and `d_delta`."""
        d_hidden[chunk.positions] = matmul.linear(d_logits, weight.T)
        if d_delta is not None and self.delta_ids is not None:
            d_delta[chunk.positions] = d_logits.index_select(-1, self.delta_ids)


class _ChunkedReduction(torch.autograd.Function):
    """The fused LM head's forward and backward pass. `inputs` are `hidden, weight, bias, delta_logits`.

    `delta_logits` is None, or a `[positions, K]` correction to the logits of the K tokens that `lora.tokens`
    trains. The output is one number per position, such as a log-prob. `d_hidden`, `d_logits` and `d_delta`
    are the gradients of that number with respect to the position's hidden state, logits and `delta_logits`.
    The backward pass multiplies them by the loss's gradient.

    With the entropy, they are the loss's own gradients, and the backward pass computes them.
    """

    @staticmethod
    def forward(ctx: Any, reducer: _Reducer, *inputs: Any) -> Tensor:
        hidden, weight, _, delta_logits = inputs
        ctx.reducer = reducer
        # The gradient from earlier microbatches, to add to in place. It is None in bf16 and under FSDP, where
        # each microbatch's gradient is moved to the fp32 master weights.
        ctx.weight_grad = weight.grad
        ctx.saved_chunks = {}  # by the chunk's index: `d_logits` or, with the entropy, the raw logits
        trains_head = any(ctx.needs_input_grad[2:4])
        values, d_hidden = reducer.new_values(hidden), torch.empty_like(hidden)
        d_delta = None if delta_logits is None else torch.empty_like(delta_logits)
        # In reverse, so that the chunk which is always saved comes last, and is full.
        for index, chunk in reversed(list(enumerate(reducer.chunks))):
            logits = reducer.raw_logits(chunk, *inputs)
            values[chunk.positions], d_logits = reducer.reduce(chunk, logits)
            if d_logits is not None:
                logits = d_logits
                reducer.backward_to_inputs(chunk, d_logits, weight, d_hidden, d_delta)
            if reducer.needs_grad and trains_head and (reducer.head.keeps_all_chunks or not index):
                ctx.saved_chunks[index] = logits
            del logits, d_logits
        ctx.save_for_backward(d_hidden, d_delta, *inputs)
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_delta, *inputs = ctx.saved_tensors
        hidden, weight, bias, _ = inputs
        reducer, (trains_weight, trains_bias) = ctx.reducer, ctx.needs_input_grad[2:4]
        factors = torch.ones_like(grad_output[:, 0]) if reducer.with_entropy else grad_output

        def scale_rows(rows: Tensor, positions: slice = slice(None)) -> Tensor:
            if reducer.with_entropy:
                return rows[positions]
            return torch.mul(rows[positions], factors[positions, None], out=torch.empty_like(rows[positions]))

        grad_weight, grad_bias = ctx.weight_grad, None
        # One matmul accumulates in fp32 by itself. Several need an fp32 total, or each sum would be rounded.
        dtype = torch.float32 if len(reducer.chunks) > 1 else weight.dtype
        needs_d_logits = trains_weight or trains_bias or reducer.with_entropy
        for index, chunk in enumerate(reducer.chunks if needs_d_logits else ()):
            is_saved = index in ctx.saved_chunks
            d_logits = ctx.saved_chunks.pop(index) if is_saved else reducer.raw_logits(chunk, *inputs)
            if reducer.with_entropy:  # so far, it holds the raw logits
                _, d_logits = reducer.reduce(chunk, d_logits, grad_output)
                reducer.backward_to_inputs(chunk, d_logits, weight, d_hidden, d_delta)
            elif not is_saved:
                _, d_logits = reducer.reduce(chunk, d_logits)
            if trains_weight:
                scaled_hidden = scale_rows(hidden, chunk.positions)
                grad_weight = matmul.weight_gradient(d_logits, scaled_hidden, grad_weight, dtype)
            if trains_bias:
                chunk_grad = (factors[chunk.positions].to(d_logits.dtype) @ d_logits).float()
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


class _UnfusedReduction(torch.autograd.Function):
    """The reduction of full `[positions, vocabulary]` logits, which it overwrites with their gradient."""

    @staticmethod
    def forward(ctx: Any, reducer: _Reducer, logits: Tensor) -> Tensor:
        ctx.reducer, ctx.logits, values = reducer, logits.detach(), reducer.new_values(logits)
        for chunk in reducer.chunks:
            values[chunk.positions], _ = reducer.reduce(chunk, ctx.logits[chunk.positions])
        return values

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        if not ctx.reducer.with_entropy:
            return None, ctx.logits.mul_(grad_output[:, None])
        for chunk in ctx.reducer.chunks:
            ctx.reducer.reduce(chunk, ctx.logits[chunk.positions], grad_output)
        return None, ctx.logits
