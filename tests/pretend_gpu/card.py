"""The pretend GPU's state: its capabilities, the tensors on it, and counts of the calls so far."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


@dataclass
class Card:
    bf16: bool = True  # false is a T4: no bf16 units and no FlashAttention
    hopper: bool = True  # false, with bf16, is an A100
    gib: float | None = None  # None means 80, with no accounting, which is faster
    taken_gib: float = 0.0  # by another process
    calls: Counter = field(default_factory=Counter)  # of kernels, captures and replays
    syncs: Counter = field(default_factory=Counter)  # each time that the host waited, by cause
    cudnn_plans: set = field(default_factory=set)
    cublas_workspace: int = 0  # which one a CUDA graph would record
    syncs_forbidden: bool = False
    allocating: bool | None = None  # whether the call in progress makes its tensors on the card
    used: int = 0
    peak: int = 0

    @property
    def capability(self):
        if not self.bf16:
            return 7, 5
        return (9, 0) if self.hopper else (8, 0)

    @property
    def total(self):
        return int((self.gib or 80) * 2**30)

    @property
    def free(self):
        return self.total - int(self.taken_gib * 2**30) - self.used

    def sync(self, cause):
        if self.syncs_forbidden:
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        self.syncs[cause] += 1


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


def storage_of(tensor):
    """Return the storage of a plain tensor or of a DTensor's local shard, or None for a meta tensor."""
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        while torch._C._functorch.is_batchedtensor(tensor):  # transformers builds Gemma's mask under vmap
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return (
            tensor.untyped_storage()
            if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
            else None
        )


def in_backward():
    return torch._C._current_graph_task_id() != -1


def on_card(tensor):
    storage = storage_of(tensor)
    # Autograd's own formulas make tensors that no Python code has seen. They follow the model.
    return storage is not None and getattr(storage, "on_card", in_backward())


def place(result, there):
    """Mark a call's new tensors as on the GPU or not. A view keeps the device of its base."""
    for tensor in tensors_in(result):
        if (storage := storage_of(tensor)) is not None and not hasattr(storage, "on_card"):
            storage.on_card = there
    return result
