"""The vocabulary head, fused with what is read of it: one number for each position.

That number's gradient by the logits is known in the forward pass, up to the factor that the loss gives each
position. So three matrix products serve any loss: the logits, and the gradients of hidden states and weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul
from padless.model.lora.token_rows import active_rows

# Logits in one matrix product, and in one block of eager fp32 work, which on a CPU stays in its cache.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**26}

# From fp32 log-probs `[p, V]`, which it may overwrite, and those positions' targets, to one value for each
# position, and a function that gives the values' gradient by the logits, `[p, V]`.
Formula = Callable[[Tensor, Tensor], tuple[Tensor, Callable[[], Tensor]]]


class LogitsFn(NamedTuple):
    """What is read of the logits."""

    formula: Formula
    targets: Callable[[slice], Tensor]  # of a chunk of the positions


def target_logprob(logprobs: Tensor, targets: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    """`targets` are `[p, 1]` token ids."""

    def gradient() -> Tensor:
        if torch.compiler.is_compiling():  # a scatter would not fuse, and the logits would be stored in fp32
            is_target = torch.arange(logprobs.shape[1], device=targets.device) == targets
            return is_target.float() - logprobs.exp()
        return logprobs.exp_().neg_().scatter_add_(-1, targets, logprobs.new_ones(()).expand(targets.shape))

    return logprobs.gather(-1, targets)[:, 0], gradient


def make_logprob_fn(targets: Tensor) -> LogitsFn:  # [P]
    return LogitsFn(target_logprob, lambda chunk: targets[chunk, None])


@dataclass(frozen=True)
class FusedHead:
    """What a model does to its logits after the head's matrix product, and how padless runs that head."""

    scale: float = 1.0
    cap: float | None = None
    keeps_all_chunks: bool = False  # for the backward pass. Otherwise it computes all but one again
    chunk_rows: int | None = None  # by default what suits the device

    @classmethod
    def from_config(cls, config: Any) -> "FusedHead":
        """A guess from the config, which the self-check then tests."""
        scale = getattr(config, "logit_scale", None) or 1.0
        for divisor in ("logits_scaling", "logits_mup_width_multiplier"):
            scale /= getattr(config, divisor, None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, product: Tensor, temperature: float = 1.0) -> Tensor:  # fp32 [p, V]
        if self.cap:
            return (product.float() * (self.scale / self.cap)).tanh_().mul_(self.cap / temperature)
        return product.float() if self.scale == temperature else product.float() * (self.scale / temperature)

    def logprobs(self, linear: nn.Linear, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """`[P, hidden]` and `[P]` to fp32 `[P]`."""
        return self.reduce(linear, hidden, make_logprob_fn(targets), temperature)

    def reduce(
        self, linear: nn.Linear, hidden: Tensor, logits_fn: LogitsFn, temperature: float, kernel: Any = None
    ) -> Tensor:
        """`kernel` takes the place of `reduce_logits_in_blocks`."""
        hidden, rows = hidden.to(linear.weight.dtype), active_rows(linear)  # Mamba's states stay in fp32
        ids, extra = (rows.ids, F.linear(hidden, rows.delta)) if rows else (None, None)
        chunks = _Chunks(
            self, logits_fn, temperature, kernel or reduce_logits_in_blocks, ids, torch.is_grad_enabled()
        )
        return _Chunked.apply(chunks, hidden, linear.weight, linear.bias, extra)


def reduce_logits(
    product: Tensor,
    targets: Tensor,
    head: FusedHead,
    formula: Formula,
    temperature: float,
    with_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    """From rows of the head's matrix product, their values `[p]` and those values' gradient by them."""
    logits = head.logits(product, temperature)
    values, gradient_of = formula(logits.log_softmax(-1), targets)
    if not with_gradient:
        return values, None
    gradient = gradient_of()
    if head.cap:
        gradient = gradient.mul_(1 - logits.mul_(temperature / head.cap).square_())
    if head.scale != temperature:
        gradient = gradient.mul_(head.scale / temperature)
    return values, gradient.to(product.dtype)


def reduce_logits_in_blocks(product: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, Tensor | None]:
    """`reduce_logits` in eager mode, with small temporaries. The gradient overwrites `product`."""
    rows, values = rows_per_chunk(BLOCK_LOGITS, product.shape[1], product.device), []
    for block, own_targets in zip(product.split(rows), targets.split(rows)):
        own_values, gradient = reduce_logits(block, own_targets, *settings)
        values.append(own_values)
        if gradient is not None:
            block.copy_(gradient)
    return torch.cat(values), None if gradient is None else product


def rows_per_chunk(logits: dict[str, int], vocabulary: int, device: torch.device) -> int:
    return max(1, logits["cpu" if device.type == "cpu" else "cuda"] // vocabulary)


class _Chunks(NamedTuple):
    """The arguments of `_Chunked` that have no gradient."""

    head: FusedHead
    measure: LogitsFn
    temperature: float
    kernel: Callable[..., tuple[Tensor, Any]]
    ids: Tensor | None  # [K] the tokens whose rows LoRA trains
    with_gradient: bool

    def reduce(
        self, chunk: slice, hidden: Tensor, weight: Tensor, bias: Tensor | None, extra: Tensor | None
    ) -> tuple[Tensor, Any]:
        product = matmul.linear(hidden[chunk], weight, bias)
        if extra is not None and self.ids is not None:
            product.index_add_(-1, self.ids, extra[chunk])
        settings = self.head, self.measure.formula, self.temperature, self.with_gradient
        return self.kernel(product, self.measure.targets(chunk), *settings)


class _Chunked(torch.autograd.Function):
    """`extra` `[P, K]` is added to the products of the tokens `chunks.ids`."""

    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, *inputs: Any) -> Tensor:
        hidden, weight, _, extra = inputs
        size = chunks.head.chunk_rows or rows_per_chunk(CHUNK_LOGITS, len(weight), hidden.device)
        ctx.chunks, ctx.slices = chunks, [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.total = weight.grad  # of earlier microbatches. None in bf16 and under FSDP, which take it away
        ctx.kept, values = {}, torch.empty(len(hidden), device=hidden.device)
        # Each value's gradient by its own row of these.
        by_hidden, by_extra = torch.empty_like(hidden), None if extra is None else torch.empty_like(extra)
        for chunk in reversed(ctx.slices):  # so that a chunk that is kept alone is a full one
            values[chunk], by_logits = chunks.reduce(chunk, *inputs)
            if chunks.with_gradient:
                by_hidden[chunk] = matmul.linear(by_logits, weight.T)
                if by_extra is not None:
                    by_extra[chunk] = by_logits.index_select(-1, chunks.ids)
                if any(ctx.needs_input_grad[2:4]) and (chunks.head.keeps_all_chunks or not chunk.start):
                    ctx.kept[chunk.start] = by_logits
            del by_logits
        ctx.save_for_backward(by_hidden, by_extra, *inputs)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        by_hidden, by_extra, *inputs = ctx.saved_tensors
        (hidden, weight, *_), (trains_weight, trains_bias) = inputs, ctx.needs_input_grad[2:4]

        def scaled(rows: Tensor, chunk: slice = slice(None)) -> Tensor:
            return torch.mul(rows[chunk], gradient[chunk, None], out=torch.empty_like(rows[chunk]))

        of_weight, of_bias = ctx.total, None
        # One product adds up in fp32 by itself. Several need an fp32 total, or each sum would round.
        precision = torch.float32 if len(ctx.slices) > 1 else weight.dtype
        for chunk in ctx.slices if trains_weight or trains_bias else ():
            by_logits = ctx.kept.pop(chunk.start, None)
            if by_logits is None:
                _, by_logits = ctx.chunks.reduce(chunk, *inputs)
            if trains_weight:
                of_weight = matmul.weight_gradient(by_logits, scaled(hidden, chunk), of_weight, precision)
            if trains_bias:
                of_chunk = (gradient[chunk].to(by_logits.dtype) @ by_logits).float()
                of_bias = of_chunk if of_bias is None else of_bias + of_chunk
            del by_logits
        if trains_weight and of_weight is None:  # FSDP needs a gradient from a pass that predicts nothing too
            of_weight = torch.zeros_like(weight)
        if trains_bias and of_bias is None:
            of_bias = torch.zeros_like(inputs[2])
        of_extra = None if by_extra is None else scaled(by_extra)
        return None, scaled(by_hidden), of_weight if ctx.total is None else None, of_bias, of_extra


class UnfusedReduction(torch.autograd.Function):
    """A measure of `[P, V]` logits, for a model that cannot use the chunked head."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, measure: LogitsFn) -> Tensor:
        values, ctx.gradient_of = measure.formula(logits.log_softmax(-1), measure.targets(slice(None)))
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient_of().mul_(gradient[:, None]), None
