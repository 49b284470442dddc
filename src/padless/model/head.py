"""The vocabulary head, fused with what is read of it so that it never holds all logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.model import products
from padless.model.token_rows import active_rows

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}

Backward = Callable[[Tensor], Tensor]  # from the values' gradient `[p, 1]` to the logits' `[p, V]`
# From the fp32 logits `[p, V]` of a chunk of the positions, which it may overwrite, to one value for each.
Measure = Callable[[Tensor, slice], tuple[Tensor, Backward]]


@dataclass(frozen=True)
class Head:
    """What a model does to its logits after the head's matrix product."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Head":
        """A guess from the config, which the self-check then tests."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def finish_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def logprobs(self, linear: nn.Linear, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """`[P, hidden]` and `[P]` to fp32 `[P]`."""
        return self.measured(linear, hidden, partial(_logprobs, targets), temperature)

    def measured(self, linear: nn.Linear, hidden: Tensor, measure: Measure, temperature: float) -> Tensor:
        rows = active_rows(linear)
        ids, extra = (rows.ids, F.linear(hidden, rows.delta)) if rows else (None, None)
        return _Chunked.apply(hidden, linear.weight, linear.bias, extra, ids, measure, self, temperature)


def _logprobs(targets: Tensor, logits: Tensor, chunk: slice) -> tuple[Tensor, Backward]:
    logits -= logits.amax(-1, keepdim=True)
    picked = logits.gather(-1, targets[chunk, None])
    sums = logits.exp_().sum(-1, keepdim=True)

    def backward(gradient: Tensor) -> Tensor:
        return logits.mul_(-gradient / sums).scatter_add_(-1, targets[chunk, None], gradient)

    return (picked - sums.log())[:, 0], backward


def _of_chunk(ctx: Any, chunk: slice, *inputs: Any) -> tuple[Tensor, Backward, Tensor | float]:
    """What the measure gives, and d logit / d product."""
    hidden, weight, bias, extra, ids = inputs
    head, temperature = ctx.head, ctx.temperature
    logits = products.linear(hidden[chunk], weight, bias).float()
    if extra is not None:
        logits.index_add_(-1, ids, extra[chunk].float())
    logits = head.finish_(logits)
    slope: Tensor | float = head.scale / temperature
    if head.cap:
        slope = (logits / head.cap).square_().neg_().add_(1).mul_(slope)
    if temperature != 1:
        logits /= temperature
    values, backward = ctx.measure(logits, chunk)
    return values, backward, slope


class _Chunked(torch.autograd.Function):
    """Keeps one chunk for the backward pass, and computes the others again there."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        extra: Tensor | None,  # [P, K], added to the products of the tokens `ids`
        ids: Tensor | None,
        measure: Measure,
        head: Head,
        temperature: float,
    ) -> Tensor:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.measure, ctx.head, ctx.temperature = measure, head, temperature
        ctx.total = weight.grad  # of earlier microbatches. None in bf16 and under FSDP, which take it away
        ctx.save_for_backward(*(inputs := (hidden, weight, bias, extra, ids)))
        values = torch.empty(len(hidden), device=hidden.device)
        for chunk in reversed(ctx.chunks):  # so that the chunk kept is a full one
            ctx.kept = None
            values[chunk], *ctx.kept = _of_chunk(ctx, chunk, *inputs)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, extra, ids = inputs = ctx.saved_tensors
        of_extra = None if extra is None else torch.empty_like(extra)
        of_hidden = torch.empty_like(hidden)
        in_place = ctx.total is not None
        of_weight = None
        if ctx.needs_input_grad[1]:
            of_weight = ctx.total if in_place else torch.zeros_like(weight)
        of_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for chunk in ctx.chunks:
            backward, slope = ctx.kept or _of_chunk(ctx, chunk, *inputs)[1:]
            ctx.kept = None
            of_logits = backward(gradient[chunk, None])
            if isinstance(slope, Tensor) or slope != 1:
                of_logits *= slope
            of_logits = of_logits.to(weight.dtype)
            of_hidden[chunk] = products.linear(of_logits, weight.T)
            if of_weight is not None:
                products.weight_gradient(of_logits, hidden[chunk], of_weight)
            if of_bias is not None:
                of_bias += of_logits.sum(0)
            if of_extra is not None:
                of_extra[chunk] = of_logits.index_select(-1, ids)
            del backward, of_logits, slope
        return of_hidden, None if in_place else of_weight, of_bias, of_extra, None, None, None, None


class OfAllLogits(torch.autograd.Function):
    """A measure of `[P, V]` logits, for a model that cannot use the chunked head."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, measure: Measure) -> Tensor:
        values, ctx.of_logits = measure(logits.clone(), slice(None))
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.of_logits(gradient[:, None]), None
