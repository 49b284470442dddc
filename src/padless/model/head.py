"""The vocabulary head, fused with the log-prob gather so that it never holds all logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.model.cpu_layers import gradient_so_far

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}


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
        return _ChunkedLogprobs.apply(hidden, linear.weight, linear.bias, targets, self, temperature)


def _exponentials(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, temperature: float
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
    """Log-probs `[P]`, exp(logit - max) `[P, V]`, their sums `[P, 1]`, and d logit / d product."""
    logits = head.finish_(F.linear(hidden, weight, bias).float())
    slope: Tensor | float = head.scale / temperature
    if head.cap:
        slope = (logits / head.cap).square_().neg_().add_(1).mul_(slope)
    if temperature != 1:
        logits /= temperature
    logits -= logits.amax(-1, keepdim=True)
    picked = logits.gather(-1, targets[:, None])
    sums = logits.exp_().sum(-1, keepdim=True)
    return (picked - sums.log())[:, 0], logits, sums, slope


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps one chunk's probabilities for the backward pass, and computes the others again there."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        head: Head,
        temperature: float,
    ) -> Tensor:
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        ctx.head, ctx.temperature, ctx.total = head, temperature, gradient_so_far(weight)
        ctx.save_for_backward(hidden, weight, bias, targets)
        logprobs = torch.empty(len(hidden), device=hidden.device)
        for chunk in reversed(ctx.chunks):  # so that the chunk kept is a full one
            ctx.kept = None
            logprobs[chunk], *ctx.kept = _exponentials(
                hidden[chunk], weight, bias, targets[chunk], head, temperature
            )
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        of_hidden = torch.empty_like(hidden)
        in_place = ctx.total is not None and ctx.total.dtype == weight.dtype
        of_weight = None
        if ctx.needs_input_grad[1]:
            of_weight = ctx.total if in_place else torch.zeros_like(weight)
        of_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        for chunk in ctx.chunks:
            exponentials, sums, slope = (
                ctx.kept
                or _exponentials(hidden[chunk], weight, bias, targets[chunk], ctx.head, ctx.temperature)[1:]
            )
            ctx.kept = None
            pull = gradient[chunk, None]
            of_logits = exponentials.mul_(-pull / sums).scatter_add_(-1, targets[chunk, None], pull)
            if isinstance(slope, Tensor) or slope != 1:
                of_logits *= slope
            of_logits = of_logits.to(weight.dtype)
            of_hidden[chunk] = of_logits @ weight
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, hidden[chunk])
            if of_bias is not None:
                of_bias += of_logits.sum(0)
            del exponentials, of_logits, slope
        return of_hidden, None if in_place else of_weight, of_bias, None, None, None
