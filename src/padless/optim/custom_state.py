"""Saves and restores the state of any torch optimizer, and checks on small tensors that this works."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from padless.errors import UserError
from padless.model.fsdp import local_shard, place_like, unshard_tensor

TRIAL_SHAPES = {1: (97,), 2: (67, 96), 3: (5, 32, 48)}  # by number of dimensions. Their shards are uneven
TRIAL_LR = 0.01
TOLERANCE = 0.02  # relative. An optimizer may compute in bf16

BuildFn = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]  # from parameter groups


class StateView:
    """Presents what a torch optimizer has in `state` and `param_groups` as named tensors and JSON values.

    Each entry has an owner: a weight's name, "group N", or "" for an entry that concerns all weights.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[Tensor, str]) -> None:
        self.optimizer, self.names = optimizer, names

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"state/{key}{path}/{owner}": tensor
            for owner, key, value in self._entries()
            for path, tensor in _tensors_in(value).items()
        }

    def record(self) -> dict[str, Any]:
        """Return, for each owner, its number of tensors and its other values."""
        record: dict[str, Any] = {}
        for owner, key, value in self._entries():
            entry = record.setdefault(owner, {"tensors": 0, "values": {}})
            entry["tensors"] += (count := len(_tensors_in(value)))
            if not count:
                entry["values"][key] = value
        return record

    @torch.no_grad()
    def restore(self, record: dict[str, Any]) -> None:
        """Give a new optimizer the values of a `record()`, and tensors to load into. It may take a step."""
        owners = record.keys() & {*self.names.values(), *self._holders()}
        expected = Counter({owner: record[owner]["tensors"] for owner in owners})

        def has_tensors() -> bool:
            return expected == Counter({owner: entry["tensors"] for owner, entry in self.record().items()})

        if not has_tensors():  # only a step shows their shapes, dtypes and sharding
            for group in self.optimizer.param_groups:
                group["lr"] = TRIAL_LR
            for weight in self.names:
                weight.grad = torch.full_like(weight, 1e-3)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if not has_tensors():
            raise UserError(
                "The optimizer adds tensors to its state after its first step, so it cannot resume."
            )
        holders = self._holders() | {n: self.optimizer.state[w] for w, n in self.names.items() if n in owners}
        for owner in owners:
            holders[owner].update(record[owner]["values"])

    def _holders(self) -> dict[str, dict[Any, Any]]:
        state: dict[Any, Any] = self.optimizer.state
        groups = {
            f"group {i}": group for i, group in enumerate(self.optimizer.param_groups) if group["params"]
        }
        return {name: state[w] for w, name in self.names.items() if w in state} | groups | {"": state}

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the owner, key and value of each piece of state. Hyperparameters are left out."""
        defaults = self.optimizer.defaults
        for owner, holder in self._holders().items():
            for key, value in holder.items():
                if isinstance(key, Tensor):
                    continue
                is_setting = key in ("params", "lr") or (key in defaults and value is defaults[key])
                if not (owner.startswith("group ") and is_setting):
                    yield owner, key, value


class Trial:
    """An optimizer on small random weights, which are placed and sharded as `like` is."""

    def __init__(self, build: BuildFn, ndims: list[int], like: Tensor) -> None:
        self.like, self.shapes = like, [TRIAL_SHAPES.get(ndim, (3,) * ndim) for ndim in ndims]
        self.weights = [tensor.requires_grad_() for tensor in self._random(seed=-1)]
        groups = [{"params": [weight], "lr": TRIAL_LR, "weight_decay": 0.0} for weight in self.weights]
        self.view = StateView(build(groups), {w: str(index) for index, w in enumerate(self.weights)})

    @torch.no_grad()
    def run(self, steps: range) -> "Trial":
        for step in steps:
            for weight, grad in zip(self.weights, self._random(step)):
                weight.grad = grad
            with torch.random.fork_rng([self.like.device] if self.like.is_cuda else []):
                torch.manual_seed(step)  # as the training loop does
                self.view.optimizer.step()
        return self

    def tensors(self) -> dict[str, Tensor]:
        return {name: weight.detach() for weight, name in self.view.names.items()} | self.view.tensors()

    def _random(self, seed: int) -> list[Tensor]:
        """Return a tensor for each weight. Later rows and weights are larger, so that no part is typical."""
        generator, tensors = torch.Generator().manual_seed(seed), []
        for number, shape in enumerate(self.shapes, 1):
            scale = number**2 * torch.logspace(-3, -1, shape[0]).view(-1, *[1] * (len(shape) - 1))
            tensors.append(place_like(self.like, scale * torch.randn(shape, generator=generator)))
        return tensors


class Checks:
    """Compares trials of an optimizer with one on plain tensors. Each check raises if the result changes.

    `masters` are the weights that the optimizer is meant for, and `device` is the rank's.
    """

    def __init__(self, build: BuildFn, masters: list[Tensor], device: torch.device) -> None:
        self._build, self._device, self._plain = build, device, local_shard(masters[0])
        self._ndims = sorted({master.ndim for master in masters}, reverse=True) * 2
        trial = Trial(build, self._ndims, self._plain)
        self._start, self._halfway = self._gather(trial), self._gather(trial.run(range(3)))
        self._record = copy.deepcopy(trial.view.record())
        self._end = self._gather(trial.run(range(3, 5)))

    @torch.no_grad()
    def resumes(self, like: Tensor | None = None) -> None:
        trial = Trial(self._build, self._ndims, self._plain if like is None else like)
        trial.view.restore(json.loads(json.dumps(self._record)))
        for name, tensor in trial.tensors().items():
            if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
                raise ValueError("a checkpoint cannot hold its partial sums")
            tensor.copy_(place_like(tensor, self._halfway[name]))
        self._require_close(trial.run(range(3, 5)), self._end)

    def runs_on_shards(self, like: DTensor) -> None:
        self._require_close(Trial(self._build, self._ndims, like).run(range(3)), self._halfway)
        self.resumes(like)

    def updates_each_weight_alone(self) -> None:
        self._require_close(Trial(self._build, self._ndims[:1], self._plain).run(range(3)), self._halfway)

    def _gather(self, trial: Trial) -> dict[str, Tensor]:
        return {name: unshard_tensor(t, self._device, t.dtype).clone() for name, t in trial.tensors().items()}

    def _require_close(self, trial: Trial, expected: dict[str, Tensor]) -> None:
        for name, actual in self._gather(trial).items():
            wanted = expected[name].double()
            error, change = (actual - wanted).norm(), (wanted - self._start.get(name, 0)).norm()
            if not error <= TOLERANCE * change + 1e-6 * wanted.norm():
                raise ValueError("its result changes")


def _tensors_in(value: Any) -> dict[str, Tensor]:
    """Return the tensors in `value`, which may be a tensor or nested lists and dicts, by their paths."""
    leaves = tree_flatten_with_path(value)[0]
    return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
