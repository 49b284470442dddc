"""The states of a hybrid model's convolutions and scans, in slots. `snapshots.py` knows whose they are."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from padless.model.carry import Slot
from padless.model.recurrent.recurrences import RecurrentLayer
from padless.rollout.engine import Load

LEAST_SNAPSHOTS = 2  # a start that groups share, and a group's prompt


def bytes_per_slot(layers: Iterable[RecurrentLayer], dtype: torch.dtype) -> int:
    return sum(math.prod(layer.state_shape) * layer.state_dtype(dtype).itemsize for layer in layers)


def rows_and_snapshots(slots: int, rows: int, load: Load) -> tuple[int, int]:
    """Divides so many slots. It leaves those that the load has no use for, and always gives the least."""
    # An episode may go on from its last reply or its last prompt. Single turns keep only what is shared.
    useful, share = (2 * load.requests, 1 / 2) if load.later_turns else (load.requests // 4, 4 / 5)
    rows = max(1, min(rows, int(share * slots), slots - LEAST_SNAPSHOTS))
    return rows, max(LEAST_SNAPSHOTS, min(LEAST_SNAPSHOTS + useful, slots - rows))


class States:
    """A slot holds anything until it is written, and on a CPU costs nothing till then."""

    def __init__(self, layers: Mapping[Slot, RecurrentLayer], slots: int, like: Tensor) -> None:
        kinds = {name: (layer.state_shape, layer.state_dtype(like.dtype)) for name, layer in layers.items()}
        # Layers of one shape are one tensor, [layers, slots, ...], so that a state moves in a few calls.
        stacks = {
            (shape, dtype): like.new_empty(count, slots, *shape, dtype=dtype)
            for (shape, dtype), count in Counter(kinds.values()).items()
        }
        unused = {kind: iter(stack.unbind()) for kind, stack in stacks.items()}
        self.layers = {name: next(unused[kind]) for name, kind in kinds.items()}  # [slots, ...] each
        self._stacks = list(stacks.values())
        self.nbytes = sum(stack.nbytes for stack in self._stacks)

    def copy(self, source: int | None, target: int) -> None:
        """None is the state at a sequence's start."""
        for stack in self._stacks:
            stack[:, target] = 0 if source is None else stack[:, source]
