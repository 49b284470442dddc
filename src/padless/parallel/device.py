"""Checks that this machine and its GPU can be used, and prepares the GPU."""

import os
import sys
from pathlib import Path
from typing import TypeVar

import torch

from padless.errors import UserError, first_line

T = TypeVar("T")
DEVICE_FILES = Path("/dev")

_earlier_peaks: dict[torch.device, int] = {}  # the most bytes allocated before the latest `lap_peak_memory`


def require_unix() -> None:
    if sys.platform == "win32":
        raise UserError("padless does not train on Windows, which lacks NCCL and Unix's signals. Use WSL 2.")


def wants_gpu() -> bool:
    """Return whether the run should use a GPU.

    A GPU that is present but that torch cannot use raises `UserError`, since a run that fell back to the CPU
    would seem to hang.
    """
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return False
    if torch.cuda.is_available():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is Slurm's
    # `device_count` asks NVML, so it finds a GPU even if the driver is too old for torch's CUDA build.
    if not hidden and (torch.cuda.device_count() or any(DEVICE_FILES.glob("nvidia[0-9]*"))):
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the former
            raise _unusable_gpu_error(error) from error
        return True
    return False


def visible_gpus() -> list[str]:
    """Return the visible GPUs, by the names that CUDA_VISIBLE_DEVICES uses."""
    count = torch.cuda.device_count() if wants_gpu() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def smallest_gpu_memory() -> int:
    """Return the total bytes of the smallest visible GPU."""
    return min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count()))


def prepare_gpu(device: torch.device) -> None:
    """Check that the GPU can run a kernel, and turn off cuDNN's attention backend."""
    try:
        (torch.ones(1, device=device) + 1).item()  # fails on a card that this build has no kernels for
    except RuntimeError as error:
        if "out of memory" in str(error) or "busy" in str(error):
            raise UserError(f"Another process is using {device}: {first_line(error)}") from error
        raise _unusable_gpu_error(error) from error
    # On an H100, SDPA prefers cuDNN, which builds an execution plan for each new input shape. Nearly every
    # microbatch has a new shape, so that would be slow.
    torch.backends.cuda.enable_cudnn_sdp(False)


def free_gpu_memory(device: torch.device) -> int:
    """Return the GPU's free memory in bytes, including what torch has reserved but not allocated."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def peak_gpu_memory(device: torch.device) -> int:
    """Return the most bytes that have been allocated on the GPU since `reset_peak_gpu_memory`."""
    return max(_earlier_peaks.get(device, 0), torch.cuda.max_memory_allocated(device))


def lap_peak_memory(device: torch.device) -> int:
    """Return the most bytes allocated on the GPU since the previous call. `peak_gpu_memory` is unaffected."""
    peak, _earlier_peaks[device] = torch.cuda.max_memory_allocated(device), peak_gpu_memory(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def reset_peak_gpu_memory(device: torch.device) -> None:
    _earlier_peaks.pop(device, None)
    torch.cuda.reset_peak_memory_stats(device)


def value_for_device(values: dict[str, T], device: torch.device) -> T:
    """Return `values["cpu"]` on a CPU, and otherwise `values["cuda"]`.

    The meta device gets the GPU's value, because it is used to estimate a GPU run.
    """
    return values["cpu" if device.type == "cpu" else "cuda"]


def _unusable_gpu_error(error: Exception) -> UserError:
    return UserError(
        f"This machine has a GPU, but torch {torch.__version__} cannot use it: {first_line(error)}\n"
        "Install a build of torch that suits the card and its driver, or update the driver. "
        "To run on the CPU, set CUDA_VISIBLE_DEVICES=-1."
    )
