"""The values of small integer tensors on the meta device, which itself stores none."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from padless.selftest.cost.operators import Arguments, named_arguments, tensors_in

LARGEST_BYTES = 2**20


class HostValues:
    """Repeats on the CPU each operator whose inputs are all known, so that `cu_seqlens` can be read later."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Tensor | None:
        if not tensor.is_meta:
            return tensor
        storage = self._copies.get(tensor.untyped_storage())
        if storage is None:
            return None
        view: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, *view)

    def read(self, tensor: Tensor) -> Tensor:
        """Unknown values read as 1, which is safe to divide by and to take the logarithm of."""
        known = self.get(tensor)
        return torch.ones_like(tensor, device="cpu") if known is None else known

    def follow(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments, result: Any) -> None:
        """Call after each operator that has a meta tensor among its arguments or results."""
        if op.is_view:
            return
        if isinstance(result, Tensor) and self._can_repeat(op, tensors_in(args, kwargs), result):
            args, kwargs = tree_map_only(Tensor, self.get, (args, kwargs))
            values = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
            storage = result.untyped_storage()
            if storage not in self._copies:
                self._copies[storage] = UntypedStorage(storage.nbytes(), device="cpu")
                self.read(result).copy_(values)
        elif op._schema.is_mutable:
            given = named_arguments(op, args, kwargs)
            for tensor in tensors_in(
                [given.get(each.name) for each in op._schema.arguments if each.is_write]
            ):
                self._copies.pop(tensor.untyped_storage(), None)

    def _can_repeat(self, op: OpOverload, inputs: list[Tensor], result: Tensor) -> bool:
        return (
            result.is_meta
            and not result.is_floating_point()
            and result.untyped_storage().nbytes() <= LARGEST_BYTES
            and "empty" not in op._opname
            and torch.Tag.nondeterministic_seeded not in op.tags
            and all(not each.is_meta or each.untyped_storage() in self._copies for each in inputs)
        )
