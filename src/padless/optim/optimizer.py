"""`Optimizer`, which reduces and clips a model's gradients, and steps one of the built-in optimizers."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from padless.config import OptimizerConfig
from padless.model.fsdp import ParallelModel, ShardedModel, local_shard
from padless.model.multimodal import TRAINED_TOWER, is_in_tower
from padless.model.parameters import hidden_matrices, match_trainable
from padless.optim.adamw import AdamW8bit, FusedAdamW
from padless.optim.muon import Muon

LR_SCALE = "padless_lr_scale"  # the key under which a parameter group has its factor from `lr_scales`
Record = dict[str, Any]  # the part of an optimizer's state that a checkpoint stores as JSON


class Optimizer:
    """The optimizer of a model's master weights. An update calls `reduce_gradients`, `gradient_norm`, `step`.

    Weight decay applies to matrices only, and not to those of a vision or audio tower that never runs.

    Attributes:
        lr: The current learning rate, before `optimizer.lr_scales`. The training loop sets it for each step.
        has_stepped: Whether the optimizer has taken a step, in this process or before a resume.
        parts: The torch optimizers, which divide the weights among them.
    """

    def __init__(
        self, weights: ParallelModel[Any], cfg: OptimizerConfig, max_grad_norm: float | None
    ) -> None:
        self.weights, self.cfg, self.max_grad_norm = weights, cfg, max_grad_norm
        self.lr, self.has_stepped = cfg.lr, False
        self._names = {master: name for name, master in weights.masters.items()}
        self._lr_scales = dict.fromkeys(weights.masters, 1.0)
        names = {parameter: name for name, parameter in weights.module.named_parameters()}
        if weights.tower:
            names |= {parameter: name for name, parameter in weights.tower.parameters.items()}
        for glob, scale in cfg.lr_scales.items():
            for parameter in match_trainable(weights.modules, glob):
                self._lr_scales[names[parameter]] *= scale
        self.parts: list[Any] = self._build_parts()

    @staticmethod
    def bytes_per_weight(cfg: OptimizerConfig, model: nn.Module) -> float:
        """Return the mean bytes of optimizer state for each trained weight of a model on the meta device."""
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        assigned = [(cls, trained[n]) for cls, names in _assign(cfg, model, trained).items() for n in names]
        state_bytes = sum(t.nbytes for cls, p in assigned for t in cls.new_state(p).values() if t.ndim)
        return float(state_bytes / max(1, sum(parameter.numel() for _, parameter in assigned)))

    @property
    def kind(self) -> str:
        """An optimizer can continue from the state of another only if their kinds are equal."""
        return self.cfg.name

    def __str__(self) -> str:
        sizes = {
            type(part).__name__: sum(p.numel() for group in part.param_groups for p in group["params"])
            for part in self.parts
        }
        return ", ".join(f"{name} for {size:,} weights" for name, size in sizes.items())

    def state(self) -> dict[str, Tensor]:
        """Return the master weights and the optimizer's tensors by name. These are live, not copies."""
        return self._master_tensors() | self._state_tensors()

    def record(self) -> Record:
        """Return the rest of the state."""
        return {"kind": self.kind, "has_stepped": self.has_stepped, "lr": self.cfg.lr}

    def can_continue(self, record: Record) -> bool:
        """Return whether the state in a checkpoint is this optimizer's, given the checkpoint's `record()`."""
        return bool(record["kind"] == self.kind)

    def restore(self, record: Record) -> dict[str, Tensor]:
        """Take on a checkpoint's `record()`, and return the tensors to load the checkpoint's into.

        If another kind of optimizer wrote the checkpoint, those are only the master weights.
        """
        self.has_stepped = record["has_stepped"]
        return self.state() if self.can_continue(record) else self._master_tensors()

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
        self._step_parts()
        self.has_stepped = True
        self.zero_grad()
        self.weights.refresh()

    def zero_grad(self) -> None:
        for master in self.weights.masters.values():
            master.grad = None

    def allocate(self) -> None:
        """Create the optimizer's state, if there is none yet."""
        for part in self.parts:
            if not part.state:
                part.state |= {p: part.new_state(p) for group in part.param_groups for p in group["params"]}

    def _step_parts(self) -> None:
        self.allocate()
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = self.lr * group[LR_SCALE]
            part.step()

    def _build_parts(self) -> list[Any]:
        cfg, parts = self.cfg, list[Any]()
        for cls, names in _assign(cfg, self.weights.module, self.weights.masters).items():
            if cls is Muon:
                parts.append(Muon(self._groups(names), self.weights.ranks, **cfg.muon_options))
            else:
                parts.append(cls(self._groups(names), (cfg.beta1, cfg.beta2), cfg.eps))
        return parts

    def _groups(self, names: list[str]) -> list[dict[str, Any]]:
        """Return torch's parameter groups for these weights: one for each rate and weight decay."""
        groups = defaultdict[tuple[float, bool], list[Tensor]](list)
        for name in names:
            master = self.weights.masters[name]
            is_idle = is_in_tower(name) and not name.startswith(TRAINED_TOWER)
            groups[self._lr_scales[name], master.ndim > 1 and not is_idle].append(master)
        lr, decay = self.cfg.lr, self.cfg.weight_decay
        return [
            {"params": masters, "lr": lr * scale, LR_SCALE: scale, "weight_decay": decay * decays}
            for (scale, decays), masters in groups.items()
        ]

    def _master_tensors(self) -> dict[str, Tensor]:
        return {f"weight/{name}": master.detach() for name, master in self.weights.masters.items()}

    def _state_tensors(self) -> dict[str, Tensor]:
        self.allocate()
        states = [(self._names[master], state) for part in self.parts for master, state in part.state.items()]
        return {f"{kind}/{name}": tensor for name, state in states for kind, tensor in state.items()}

    def _gradients(self) -> list[Tensor]:
        return [
            local_shard(master.grad) for master in self.weights.masters.values() if master.grad is not None
        ]


def _assign(cfg: OptimizerConfig, module: nn.Module, trained: Mapping[str, Tensor]) -> dict[Any, list[str]]:
    """Return the names of the `trained` weights that each torch optimizer class updates.

    Muon takes only matrices of the language model `module`, and so none of a vision tower's.
    """
    matrices = hidden_matrices(module) if cfg.name == "muon" else set()
    for_muon = {name for name, parameter in module.named_parameters() if parameter in matrices}
    names = defaultdict[Any, list[str]](list)
    for name, weight in trained.items():
        in_8_bits = cfg.name == "adamw_8bit" and AdamW8bit.suits(weight)
        names[Muon if name in for_muon else AdamW8bit if in_8_bits else FusedAdamW].append(name)
    return names
