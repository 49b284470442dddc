"""The optimizer (AdamW on fp32 master weights, with gradient clipping) and the learning-rate schedules."""

import math
from typing import Any

import torch
from torch import Tensor

from padless.config import OptimizerConfig, SchedulerConfig
from padless.model.fsdp import ParallelModel, ShardedModel, local_shard
from padless.model.multimodal import is_in_tower


def lr_multiplier(cfg: SchedulerConfig, step: int, steps: int) -> float:
    """Return the fraction of the peak learning rate at `step` of `steps`, counting from 1."""
    if step <= cfg.warmup_steps:
        return step / cfg.warmup_steps
    progress = (step - 1 - cfg.warmup_steps) / (steps - cfg.warmup_steps)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return cfg.final_fraction + (1 - cfg.final_fraction) * decay[cfg.name]


class Optimizer:
    """Fused AdamW on a model's master weights. An update calls `reduce_gradients`, `gradient_norm`, `step`.

    Weight decay applies to matrices only, and not to those of a vision or audio tower. The training loop sets
    `lr` for each step.
    """

    def __init__(
        self, weights: ParallelModel[Any], cfg: OptimizerConfig, max_grad_norm: float | None
    ) -> None:
        self.weights, self.cfg, self.max_grad_norm = weights, cfg, max_grad_norm
        self.lr = cfg.lr
        decayed, undecayed = list[Tensor](), list[Tensor]()
        for name, master in weights.masters.items():
            (decayed if master.ndim > 1 and not is_in_tower(name) else undecayed).append(master)
        groups = [
            {"params": decayed, "weight_decay": cfg.weight_decay},
            {"params": undecayed, "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, fused=True)

    @property
    def has_stepped(self) -> bool:
        """Whether the optimizer has taken a step, in this process or before a resume."""
        return any(moments["step"] for moments in self._adamw.state.values() if moments)

    def state(self) -> dict[str, Tensor]:
        """Return the master weights and Adam's state by name, creating that state if there is none yet.

        These are the live tensors, so copying a checkpoint into them restores the optimizer.
        """
        tensors = {}
        for name, master in self.weights.masters.items():
            moments = self._adamw.state[master]
            if not moments:
                moments["step"] = torch.zeros((), device=local_shard(master).device)
                moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
            tensors[f"weight/{name}"] = master.detach()
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in moments.items()}
        return tensors

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        """Sum the gradients over all ranks. Every rank must call this."""
        for master in self.weights.masters.values():
            if master.grad is None:  # no token reached this weight, but its moments must still decay
                master.grad = torch.zeros_like(master)
        self.weights.sum_gradients(self._gradients())

    @torch.no_grad()
    def gradient_norm(self) -> float:
        """Return the L2 norm of the full gradient. All ranks must call this, after `reduce_gradients`."""
        gradients = self._gradients()
        if gradients[0].is_cpu:  # row by row, since on a CPU one fp32 sum over a large tensor is inexact
            norms = torch.cat([torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in gradients])
        else:  # a GPU sums as a tree, and the foreach kernel takes a tenth of the launches
            norms = torch.stack(torch._foreach_norm(gradients))
        squares = norms.double().square().sum().cpu()
        if isinstance(self.weights, ShardedModel):  # the shards of each replica add up to the entire gradient
            squares = self.weights.ranks.sum(squares) / self.weights.replicas
        return math.sqrt(squares)

    @torch.no_grad()
    def step(self, gradient_norm: float) -> None:
        """Clip the gradients to `max_grad_norm`, update the weights, and clear the gradients."""
        if self.max_grad_norm and gradient_norm > self.max_grad_norm:
            torch._foreach_mul_(self._gradients(), self.max_grad_norm / gradient_norm)
        for group in self._adamw.param_groups:
            group["lr"] = self.lr
        self._adamw.step()
        self.zero_grad()
        self.weights.refresh()

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def _gradients(self) -> list[Tensor]:
        return [
            local_shard(master.grad) for master in self.weights.masters.values() if master.grad is not None
        ]
