"""Enforces CUDA's rules on mixing devices, and counts the calls that make the host wait."""

import mmap
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.pretend_gpu.card import CPU, CUDA, on_card, place, tensors_in

ON_THE_CARD = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# Calls whose result, or its shape, has to reach the host.
WAITING = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__"}
WAITING |= {"nonzero", "argwhere", "masked_select", "unique", "bincount", "equal", "allclose"}
ACROSS_DEVICES = {
    "copy_",
    "_foreach_copy_",
    "view_as",
    "expand_as",
    "__set__",
    "_has_compatible_shallow_copy_type",
}


class Placement(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if "/torch/distributed/" in (caller := _calling_file()):
            return self._for_fsdp(caller, name, function, args, kwargs)
        if name == "__get__":
            field, there = getattr(function.__self__, "__name__", ""), on_card(args[0])
            return ON_THE_CARD[field] if there and field in ON_THE_CARD else place(function(*args), there)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)

        there = self._check(name, args, tensors_in(*args, *kwargs.values()))
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", _real(kwargs["device"])
            if there and name in ("tensor", "as_tensor"):
                self.card.sync("copy")
        is_ballast = name == "zeros" and args and isinstance(args[0], int) and args[0] > 2**26
        if there and is_ballast and not self.card.gib:
            # A memory trial's ballast is gigabytes. The system zeroes only the pages that are touched.
            pages = mmap.mmap(-1, args[0] * kwargs["dtype"].itemsize, mmap.MAP_PRIVATE)
            return self._run(True, torch.frombuffer, pages, dtype=kwargs["dtype"])
        if there and name == "histc":  # only CUDA's counts whole numbers
            return self._run(True, lambda: function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))
        if there and "grouped_mm" in name and (args[0].itemsize != 2 or self.card.capability < (9, 0)):
            self.card.sync(name)  # without a native kernel, the host reads the offsets and loops over experts
        if there and function is F.scaled_dot_product_attention:
            self._plan(*args[:2])
        return self._run(there, function, *args, **kwargs)

    def _for_fsdp(self, caller, name, function, args, kwargs):
        """Run a call from FSDP, which uses gloo and sees the real devices. Only gradients leave the GPU."""
        if name == "pin_memory":
            return args[0]
        if name == "to" and caller.endswith("_fsdp_collectives.py") and CPU in args[1:]:
            return self._run(False, args[0].clone)
        if "device" in kwargs:
            kwargs["device"] = _real(kwargs["device"])
        return self._run(True, function, *args, **kwargs)

    def _run(self, there, function, /, *args, **kwargs):
        before, self.card.allocating = self.card.allocating, there
        try:
            return place(function(*args, **kwargs), there)
        finally:
            self.card.allocating = before

    def _check(self, name, args, tensors):
        """Check a call's devices and count any sync. Return whether the call runs on the GPU."""
        places = [on_card(tensor) for tensor in tensors]
        if not any(places):
            return False
        strays = [t for t, there in zip(tensors, places) if not there and t.ndim and not t.is_meta]
        if name in ("__getitem__", "__setitem__") and places[0]:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            advanced = [part for part in index if isinstance(part, Tensor | list)]
            if any(isinstance(i, list) or i.dtype == torch.bool or not on_card(i) for i in advanced):
                self.card.sync("index")
            # Indices may come from the host. So may what is assigned to a slice, which is a plain copy.
            strays = [t for t in strays if advanced and not any(t is part for part in advanced)]
        if strays and name not in ACROSS_DEVICES:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
            )
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in WAITING or (name == "where" and len(args) == 1) or (name == "copy_" and strays):
            self.card.sync(name)
        return True

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking = {"cpu": CPU, "cuda": CUDA}.get(name), None, False
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and on_card(args[0]):
                device = CUDA
        was = on_card(tensor)
        there = was if device is None else device.type == "cuda"
        if was != there and device.type != "meta" and not (there and non_blocking):
            self.card.sync("copy")
        return self._run(there, tensor.to, _real(device), dtype, copy=copy or was != there)

    def _plan(self, query, key):
        """Record the plan that cuDNN, which SDPA prefers on an H100, would build for a new shape."""
        if self.card.bf16 and query.itemsize == 2 and torch.backends.cuda.cudnn_sdp_enabled():
            self.card.cudnn_plans.add((query.shape, key.shape))


def _real(device):
    return CPU if device is not None and torch.device(device).type == "cuda" else device


def _calling_file():
    frame = sys._getframe(2)
    while frame.f_code.co_filename.endswith(("torch/overrides.py", "torch/_tensor.py")):
        frame = frame.f_back
    return frame.f_code.co_filename
