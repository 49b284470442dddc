"""Muon, as `torch.optim.Muon` computes it, for sharded matrices and for stacked experts.

torch orthogonalises one matrix at a time, and needs all of it on the rank. Here matrices of one shape are
orthogonalised as a batch, and each by only one rank, which sends the result back to the others.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from padless.model.fsdp import local_shard
from padless.optim.batching import batches
from padless.parallel.ranks import Ranks

NS_COEFFICIENTS, NS_EPS = (3.4445, -4.7750, 2.0315), 1e-7  # torch's defaults
BATCH_VALUES = 2**26  # the most values that a rank orthogonalises at once, unless one matrix has more


class _Matrices(NamedTuple):
    """This rank's part of some matrices, as `[matrices, rows, columns]`, and the update to orthogonalise."""

    weight: Tensor
    update: Tensor
    lr: float


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for `[rows, columns]` weights and `[experts, rows, columns]` stacks.

    All ranks must call `step`, which overwrites the gradients.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        ranks: Ranks,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
    ) -> None:
        super().__init__(groups, {})
        self.ranks, self.momentum, self.nesterov = ranks, momentum, nesterov
        self.ns_steps, self.adjust_lr_fn = ns_steps, adjust_lr_fn
        # The process groups of the ranks that hold the other shards of a weight, and copies of this shard.
        self._shards, self._replicas = None, dist.group.WORLD if ranks.size > 1 else None
        if isinstance(weight := groups[0]["params"][0], DTensor):
            *replicas, shards = weight.device_mesh.get_all_groups()
            self._shards, self._replicas = shards if shards.size() > 1 else None, next(iter(replicas), None)

    @staticmethod
    def new_state(weight: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # FSDP shards the first dimension: a matrix's rows are split among ranks, but an expert stays whole.
        by_shape = defaultdict[tuple[int, int, bool], list[_Matrices]](list)
        for group in self.param_groups:
            weights = [local_shard(weight) for weight in group["params"]]
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            for full, weight, update in zip(group["params"], weights, self._apply_momentum(group["params"])):
                rows, columns = full.shape[-2:]
                lr, count = self._adjust(group["lr"], rows, columns), max(1, BATCH_VALUES // (rows * columns))
                if full.ndim == 2:
                    is_split = self._shards is not None
                    by_shape[rows, columns, is_split].append(_Matrices(weight[None], update[None], lr))
                elif len(weight):
                    pieces = zip(weight.split(count), update.split(count))
                    by_shape[rows, columns, False] += [_Matrices(*piece, lr) for piece in pieces]

        for (rows, columns, is_split), parts in by_shape.items():
            shards = self._shards if is_split else None
            limit = max(1, BATCH_VALUES // (rows * columns)) * _size(shards) * _size(self._replicas)
            for batch in batches(parts, lambda part: len(part.weight), limit):
                self._update(batch, rows, shards)

    def _apply_momentum(self, weights: list[Tensor]) -> list[Tensor]:
        """Advance the momentum, and return this rank's shard of each update that is to be orthogonalised."""
        grads = [local_shard(weight.grad) for weight in weights if weight.grad is not None]
        buffers = [local_shard(self.state[weight]["momentum_buffer"]) for weight in weights]
        torch._foreach_lerp_(buffers, grads, 1 - self.momentum)
        if not self.nesterov:
            return buffers
        torch._foreach_lerp_(grads, buffers, self.momentum)
        return grads

    def _adjust(self, lr: float, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "original":
            return lr * math.sqrt(max(1, rows / columns))
        return lr * 0.2 * math.sqrt(max(rows, columns))

    def _update(self, batch: list[_Matrices], rows: int, shards: dist.ProcessGroup | None) -> None:
        """Orthogonalise the updates of matrices that have `rows` rows in all, and apply them."""
        weights, updates, rates = zip(*batch)
        counts, (_, local_rows, columns) = [len(weight) for weight in weights], weights[0].shape
        # Collectives need equal parts, so zeros fill up the last shard's rows and the last rank's matrices.
        workers = _size(shards) * _size(self._replicas)
        shape = math.ceil(sum(counts) / workers) * workers, math.ceil(rows / _size(shards)), columns
        stack = weights[0].new_zeros(shape, dtype=torch.bfloat16)
        torch._foreach_copy_(stack[: sum(counts), :local_rows].split(counts), updates)

        stack = stack.to(self.ranks.device)  # under CPU offload, the GPU still does the matmuls
        share = stack.chunk(self._replicas.size())[self._replicas.rank()] if self._replicas else stack
        share = self._orthogonalize_shards(share, rows, shards) if shards else self._orthogonalize(share)
        if self._replicas:
            dist.all_gather(list(stack.chunk(self._replicas.size())), share.contiguous(), self._replicas)
            share = stack

        steps = share[: sum(counts), :local_rows].to(weights[0].device).contiguous().float().split(counts)
        torch._foreach_mul_(steps, rates)
        torch._foreach_sub_(weights, steps)

    def _orthogonalize_shards(self, stack: Tensor, rows: int, shards: dist.ProcessGroup) -> Tensor:
        """Orthogonalise matrices of which `stack` is this rank's shard, `[matrices, shard rows, columns]`.

        Each rank of `shards` receives all the rows of some matrices, and returns the results' shards.
        """
        size, received = shards.size(), torch.empty_like(stack)
        dist.all_to_all_single(received, stack, group=shards)
        whole = received.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)  # [matrices / size, rows, _]
        whole[:, :rows] = self._orthogonalize(whole[:, :rows])
        by_rank = whole.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1).contiguous()
        dist.all_to_all_single(stack, by_rank, group=shards)
        return stack

    def _orthogonalize(self, matrices: Tensor) -> Tensor:
        """Bring the singular values of bf16 `[matrices, rows, columns]` near 1, by Newton-Schulz steps."""
        a, b, c = NS_COEFFICIENTS
        is_tall = matrices.shape[1] > matrices.shape[2]
        x = matrices.mT if is_tall else matrices
        x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=NS_EPS)
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.mT if is_tall else x


def _size(group: dist.ProcessGroup | None) -> int:
    return group.size() if group else 1
