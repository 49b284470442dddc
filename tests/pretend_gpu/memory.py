"""Counts the bytes of every tensor on the card, and runs out of them. There is no fragmentation."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu.card import in_backward, storage_of, tensors_in


class Allocator(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            card, result = self.card, operator(*args, **kwargs or {})
        if not (in_backward() if card.allocating is None else card.allocating):
            return result
        for storage in map(storage_of, tensors_in(result)):
            if storage is None or hasattr(storage, "counted") or not getattr(storage, "on_card", True):
                continue
            if (size := storage.nbytes()) > card.free:
                card.calls["out of memory"] += 1
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            storage.counted, card.used = True, card.used + size
            card.peak = max(card.peak, card.used)
            weakref.finalize(storage, self._free, size)
        return result

    def _free(self, size):
        self.card.used -= size
