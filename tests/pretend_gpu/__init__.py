"""A CUDA device simulated on the CPU, so that padless's GPU branches run in CI.

It enforces CUDA's rules on devices, host syncs, graphs and memory, and FlashAttention's limits.
It says nothing of real kernels, streams, NCCL or speed.
"""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import peft  # noqa: F401  (these look for a device as they load, and must find none)
import torch
import torch.utils.checkpoint
import transformers.modeling_utils  # noqa: F401
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh

from padless.model import fsdp
from tests.pretend_gpu import compiling, flash
from tests.pretend_gpu.card import CUDA, Card
from tests.pretend_gpu.graphs import Graph, capture
from tests.pretend_gpu.memory import Allocator
from tests.pretend_gpu.placement import Placement

H100_BUS = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # transformers picks MoE kernels by it

__all__ = ["CUDA", "Card", "off_the_card", "pretend_gpu"]

# For an oracle, which runs on the CPU. Watching its every call would take several times as long.
off_the_card = torch._C.DisableTorchFunction


@contextmanager
def pretend_gpu(**settings):
    """Yields the `Card`. `Ranks` that are made inside take it as their device."""
    card, kernels = Card(**settings), torch.library.Library("aten", "IMPL")
    with ExitStack() as undo:
        undo.callback(kernels._destroy)
        kernels.impl("addmm.dtype_out", _addmm_in_fp32, "CPU")
        kernels.impl("bmm.dtype_out", _bmm_in_fp32, "CPU")
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, True)
        for patch in (
            flash.installed(card),
            compiling.installed(card),
            mock.patch.multiple(torch.cuda, **_runtime(card)),
            # Accelerate gives the device an index only under a launcher.
            mock.patch.dict(
                os.environ, ACCELERATE_TORCH_DEVICE=str(CUDA) if "RANK" in os.environ else "cuda"
            ),
            mock.patch.object(AcceleratorState, "_check_initialized"),  # it expects a CPU
            mock.patch.object(torch.Tensor, "backward", _backward),
            mock.patch.object(fsdp, "init_device_mesh", lambda _, *a, **k: init_device_mesh("cpu", *a, **k)),
            # A checkpoint compares devices, of which it sees the real one in some passes.
            mock.patch.dict(
                torch.utils.checkpoint._allowed_determinism_checks_to_fns,
                default=lambda x: (x.shape, x.dtype),
            ),
            Allocator(card) if card.gib else nullcontext(),
            Placement(card),
        ):
            undo.enter_context(patch)
        yield card


def _addmm_in_fp32(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """Multiply bf16 matrices into an fp32 result, which torch implements only for CUDA."""
    assert (
        left.dtype == right.dtype == torch.bfloat16 and total.dtype == out.dtype == out_dtype == torch.float32
    )
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def _bmm_in_fp32(left, right, out_dtype, *, out):
    assert left.dtype == right.dtype == torch.bfloat16 and out.dtype == out_dtype == torch.float32
    return torch.bmm(left.float(), right.float(), out=out)


def _backward(loss, gradient=None):
    compiling.backward([loss], [torch.ones_like(loss) if gradient is None else gradient])


class Stream:
    def wait_stream(self, other):
        """Do nothing, since all work runs synchronously."""


def _runtime(card):
    def nothing(*_):
        return None

    return {
        "_lazy_init": nothing,
        "current_device": lambda: CUDA.index,
        "get_device_name": lambda *_: "pretend GPU",
        "get_device_capability": lambda *_: card.capability,
        "get_device_properties": lambda *_: SimpleNamespace(total_memory=card.total, **H100_BUS),
        "is_bf16_supported": lambda including_emulation=True: card.bf16 or including_emulation,
        "mem_get_info": lambda *_: (card.free, card.total),
        "memory_allocated": lambda *_: card.used,
        "memory_reserved": lambda *_: card.used,
        "max_memory_allocated": lambda *_: card.peak,
        "reset_peak_memory_stats": lambda *_: setattr(card, "peak", card.used),
        "empty_cache": nothing,
        "get_rng_state": nothing,  # its random numbers are the CPU's
        "set_rng_state": nothing,
        "synchronize": lambda *_: card.sync("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(card, "syncs_forbidden", mode == "error"),
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "graph_pool_handle": nothing,
        "CUDAGraph": partial(Graph, card),
        "graph": capture,
    }
