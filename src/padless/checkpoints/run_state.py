"""Copies a recipe's `run.state` for a checkpoint, and restores it exactly. Nothing is pickled.

JSON values go into `state.json`, and tensors into a safetensors file beside it.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from padless.checkpoints.load import require_intact
from padless.errors import InvalidRunState
from padless.parallel.ranks import Ranks
from padless.terminal import printable

TENSOR_FILES = "run_state_*.safetensors"
SCALARS = frozenset({type(None), bool, int, float, str})  # exact types: a subclass would not come back

Location = tuple[str | int, ...]  # the keys and list indices that lead to a value


@dataclass(frozen=True)
class StateSnapshot:
    """A copy of `run.state` that later changes to it do not reach.

    Attributes:
        entry: What `state.json` stores. `values` has null in place of each item of `tensors`, and of each of
            `aliases`, which are further references to a list, dict or tensor that the state holds already.
        tensors: The contents of the safetensors file, or nothing if the state has no tensor.
    """

    entry: dict[str, Any]
    tensors: bytes = b""

    @classmethod
    def capture(cls, state: dict[str, Any]) -> "StateSnapshot":
        """Copy the state, or raise `InvalidRunState` if a part of it would not come back exactly."""
        entry: dict[str, Any] = {"tensors": [], "aliases": []}
        tensors: dict[str, Tensor] = {}
        seen: dict[int, Location] = {}

        def copy(value: Any, location: Location) -> Any:
            if type(value) in SCALARS:
                return value
            if id(value) in seen:
                entry["aliases"].append({"at": location, "of": seen[id(value)]})
                return None
            seen[id(value)] = location
            if problem := _why_not_storable(value):
                raise InvalidRunState(f"{describe_location(location)} {problem}")
            if type(value) is dict:
                return {key: copy(item, (*location, key)) for key, item in value.items()}
            if type(value) is list:
                return [x if type(x) in SCALARS else copy(x, (*location, n)) for n, x in enumerate(value)]
            tensors[str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
            entry["tensors"].append(
                {"at": location, "on_cpu": value.is_cpu, "requires_grad": value.requires_grad}
            )
            return None

        entry["values"] = copy(state, ())
        if not tensors:
            return cls(entry)
        try:
            content = safetensors.torch.save(tensors)
        except KeyError as error:
            raise InvalidRunState(
                f"run.state has a tensor of a dtype that cannot be saved: {error}."
            ) from None
        # An evaluation may change the state of a step that is saved already. A new name lets the new file be
        # written before `state.json` is replaced, so that a kill leaves the checkpoint whole.
        return cls(entry | {"file": TENSOR_FILES.replace("*", _digest(content))}, content)

    @classmethod
    def read(cls, checkpoint: Path | None, entry: dict[str, Any] | None) -> "StateSnapshot":
        """Read the snapshot whose `entry` is in the checkpoint's `state.json`. Without one, it is empty."""
        if not (checkpoint and entry):
            return cls.capture({})
        if "file" not in entry:
            return cls(entry)
        content = next(
            (f.read_bytes() for f in checkpoint.glob(TENSOR_FILES) if f.name == entry["file"]), b""
        )
        if TENSOR_FILES.replace("*", _digest(content)) != entry["file"]:
            require_intact(checkpoint)  # it names the damage, and an intact checkpoint
            raise InvalidRunState(f"{checkpoint} lacks the tensors of run.state.")
        return cls(entry, content)

    @property
    def files(self) -> dict[str, bytes]:
        """The files that a checkpoint needs beside `state.json`, by name."""
        return {self.entry["file"]: self.tensors} if self.tensors else {}

    @cached_property
    def digest(self) -> str:
        """A hash of all values and tensors. Unlike `==`, it tells 1 from 1.0, and finds NaN equal to NaN."""
        return _digest(json.dumps(self.entry).encode())

    def restore(self, device: torch.device) -> dict[str, Any]:
        """Build the state anew. Tensors that were not on the CPU go to `device`."""
        state: dict[str, Any] = json.loads(json.dumps(self.entry["values"]))

        def put(location: Location, value: Any) -> None:
            reduce(getitem, location[:-1], state)[location[-1]] = value  # type: ignore[arg-type, index]

        tensors = safetensors.torch.load(self.tensors) if self.tensors else {}
        for number, info in enumerate(self.entry["tensors"]):
            tensor = tensors[str(number)].to("cpu" if info["on_cpu"] else device, copy=True)
            put(info["at"], tensor.requires_grad_(info["requires_grad"]))
        for alias in self.entry["aliases"]:
            put(alias["at"], reduce(getitem, alias["of"], state))
        return state


def capture_on_all_ranks(state: dict[str, Any], ranks: Ranks) -> StateSnapshot:
    """Copy the state, or raise on all ranks unless it can be stored and is the same on all of them."""
    try:
        snapshot = StateSnapshot.capture(state)
        result: str | InvalidRunState = snapshot.digest if ranks.size > 1 else ""
    except InvalidRunState as error:
        result = error
    results = ranks.gather(result)
    for result in results:
        if isinstance(result, InvalidRunState):
            raise result
    if len(set(results)) > 1:
        by_rank = ranks.gather(digest_by_key(state))
        keys = (key for digests in by_rank for key in digests if len({d.get(key) for d in by_rank}) > 1)
        raise InvalidRunState(
            f"{describe_location(tuple(keys)[:1])} differs between the ranks, but a checkpoint stores one "
            "run.state. Compute it from what every rank has, such as the rewards, and not from a clock, the "
            "order of a set or an unseeded random generator."
        )
    return snapshot


def digest_by_key(state: dict[str, Any]) -> dict[str, str]:
    return {key: StateSnapshot.capture({key: value}).digest for key, value in state.items()}


def describe_location(location: Location) -> str:
    return printable("run.state" + "".join(f"[{key!r}]" for key in location))


def _why_not_storable(value: Any) -> str | None:
    """Return the end of a sentence that says why a checkpoint cannot store the value, or None if it can."""
    if type(value) is dict:
        for key in value:
            if type(key) is not str:
                return f"has a key of type {type(key).__name__}, but JSON has only str keys. Use str(key)."
    elif type(value) is Tensor:
        if value.grad_fn:
            return "is part of an autograd graph, which a checkpoint cannot store. Call .detach() on it."
        if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            return "is not a dense tensor, so a checkpoint cannot store it."
    elif type(value) is not list:
        remedies = {
            dict: "dict(value)",
            tuple: "list(value)",
            set: "sorted(value)",
            np.generic: "value.item()",
            np.ndarray: "torch.from_numpy(value)",
        }
        remedy = next((f" Store {text}." for kind, text in remedies.items() if isinstance(value, kind)), "")
        return (
            f"has the type {type(value).__name__}, but a checkpoint stores only None, bool, int, float, str, "
            f"list, dict and torch.Tensor.{remedy}"
        )
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
