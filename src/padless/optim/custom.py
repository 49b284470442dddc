"""Any torch optimizer, by `optimizer._target_`.

Under FSDP the optimizer gets the sharded `DTensor`s, if a trial shows that they do not change its result.
Otherwise each weight is sent whole to one rank, which updates it and keeps its state.
"""

import hashlib
import json
import math
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from padless.config import OptimizerConfig
from padless.errors import UserError, first_line
from padless.model.fsdp import local_shard
from padless.model.patches import import_bitsandbytes
from padless.optim.custom_state import Checks, StateView, Trial
from padless.optim.optimizer import Optimizer, Record


def optimizer_class(cfg: OptimizerConfig) -> type[Optimizer]:
    return CustomOptimizer if cfg._target_ else Optimizer


class CustomOptimizer(Optimizer):
    """An `Optimizer` that steps the torch optimizer which `cfg._target_` builds.

    All ranks must call `record` and `restore`.
    """

    _whole: "_WholeWeights | None" = None

    @staticmethod
    def bytes_per_weight(cfg: OptimizerConfig, model: nn.Module) -> float:
        """Measure the optimizer's state on one small matrix. That is exact if it is elementwise."""
        with _explain_failure(cfg, "failed in a trial on a small matrix"):
            trial = Trial(partial(_build, cfg), [2], torch.zeros(())).run(range(2))
        return sum(t.nbytes for t in trial.view.tensors().values() if t.ndim) / trial.weights[0].numel()

    def __str__(self) -> str:
        return type(self.parts[0]).__name__ + (
            ", with each weight gathered on one rank" if self._whole else ""
        )

    def record(self) -> Record:
        state = {
            owner: x for own in self.weights.ranks.gather(self._view.record()) for owner, x in own.items()
        }
        return super().record() | {"state": state}

    def restore(self, record: Record) -> dict[str, Tensor]:
        with self._gathered():
            self.parts = [self._new_optimizer()]
            if self.can_continue(record):
                self._view.restore(record["state"])
        return super().restore(record)

    def allocate(self) -> None:
        """Do nothing: torch's optimizers create their state in their first step."""

    @property
    def kind(self) -> str:
        # Other settings may give the state other entries or groups, so they make it another kind.
        cfg = self.cfg
        settings = json.dumps([cfg.kwargs, cfg.lr_scales, cfg.weight_decay], sort_keys=True, default=_name)
        return f"{_name(cfg._target_)} {hashlib.sha256(settings.encode()).hexdigest()[:12]}"

    def _build_parts(self) -> list[Any]:
        cfg, masters = self.cfg, list(self.weights.masters.values())
        with _explain_failure(cfg, "failed in a trial on small tensors"):
            checks = Checks(partial(_build, cfg), masters, self.weights.ranks.device)
        with _explain_failure(cfg, "cannot be resumed from the tensors and JSON values in its state"):
            checks.resumes()
        if isinstance(masters[0], DTensor) and not self._passes(partial(checks.runs_on_shards, masters[0])):
            with _explain_failure(
                cfg, "needs distributed=ddp, as it must see all weights at once, unsharded"
            ):
                checks.updates_each_weight_alone()
            self._whole = _WholeWeights(masters, self.weights.ranks.device)
        for master in masters:
            master.requires_grad_()  # some optimizers skip a tensor without it
        with self._gathered():
            return [self._new_optimizer()]

    def _passes(self, check: Callable[[], None]) -> bool:
        try:
            check()
            has_passed = True
        except Exception:
            has_passed = False
        return all(self.weights.ranks.gather(has_passed))

    def _new_optimizer(self) -> torch.optim.Optimizer:
        groups = self._groups(list(self.weights.masters))
        seen = self._whole.copies if self._whole else {master: master for master in self._names}
        for group in groups:
            group["params"] = [seen[master] for master in group["params"] if master in seen]
        self._view = StateView(_build(self.cfg, groups), {w: self._names[m] for m, w in seen.items()})
        return self._view.optimizer

    def _step_parts(self) -> None:
        with self._gathered(updates=True):
            super()._step_parts()

    def _gathered(self, updates: bool = False) -> AbstractContextManager[None]:
        return self._whole.gathered(updates) if self._whole else nullcontext()

    def _state_tensors(self) -> dict[str, Tensor]:
        return self._view.tensors()


class _WholeWeights:
    """Assigns each sharded weight to one rank of its shard group, which holds a whole copy during a step."""

    def __init__(self, masters: list[Any], device: torch.device) -> None:
        self._group, self._device = masters[0].device_mesh.get_all_groups()[-1], device
        self._owners, loads = dict[Tensor, int](), [0] * self._group.size()
        for master in sorted(masters, key=torch.numel, reverse=True):
            self._owners[master] = owner = loads.index(min(loads))
            loads[owner] += master.numel()
        own = (master for master in masters if self._owners[master] == self._group.rank())
        self.copies = {master: local_shard(master).new_empty(0).requires_grad_() for master in own}

    @contextmanager
    def gathered(self, updates: bool) -> Iterator[None]:
        """Fill the copies. With `updates`, also give them the gradients, and send their new values back."""
        for master, owner in self._owners.items():
            weight = self._gather(master, owner)
            grad = self._gather(master.grad, owner) if updates else None
            if master in self.copies:
                self.copies[master].data, self.copies[master].grad = weight, grad
        yield
        for master, owner in self._owners.items() if updates else ():
            shard = local_shard(master.detach())
            whole = self.copies.get(master, shard[:0]).detach()
            shard.copy_(self._exchange(whole, *reversed(self._splits(master, owner))))
        for copy in self.copies.values():
            copy.grad, copy.data = None, copy.new_empty(0)

    def _gather(self, tensor: Any, owner: int) -> Tensor:
        return self._exchange(local_shard(tensor.detach()), *self._splits(tensor, owner))

    def _splits(self, tensor: Tensor, owner: int) -> tuple[list[int], list[int]]:
        """Return the rows that this rank sends to each rank, and receives from each, to gather a tensor."""
        size, rank = self._group.size(), self._group.rank()
        most = math.ceil(len(tensor) / size)
        rows = [len(range(len(tensor))[other * most : (other + 1) * most]) for other in range(size)]
        return [rows[rank] * (other == owner) for other in range(size)], [n * (rank == owner) for n in rows]

    def _exchange(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = torch.empty(sum(received), *tensor.shape[1:], device=self._device)
        dist.all_to_all_single(result, tensor.to(self._device).contiguous(), received, sent, self._group)
        return result.to(tensor.device)


def _build(cfg: OptimizerConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    target: Any = cfg._target_  # a recipe may have given the class itself
    if isinstance(target, str):
        target = _import(target)
    with _explain_failure(cfg, "cannot be built"):
        optimizer = target(groups, lr=cfg.lr, **cfg.kwargs)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_: {_name(target)} does not build a torch.optim.Optimizer.")
    if cfg.weight_decay and "weight_decay" not in optimizer.defaults:
        raise UserError(f"optimizer.weight_decay is set, but {_name(target)} has no weight decay.")
    return optimizer


def _import(path: str) -> Any:
    """Import a dotted path, from the installed packages or the working directory."""
    if path.startswith("bitsandbytes"):
        import_bitsandbytes()
    sys.path.append("")
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"optimizer._target_: cannot import {path}: {first_line(error)}") from error
    finally:
        sys.path.pop()


@contextmanager
def _explain_failure(cfg: OptimizerConfig, problem: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The optimizer {_name(cfg._target_)} {problem}: {first_line(error)}") from error


def _name(target: Any) -> str:
    return str(getattr(target, "__qualname__", target))
