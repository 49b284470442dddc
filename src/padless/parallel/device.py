"""What padless needs of the machine, checked before anything else."""

import os
import sys
from pathlib import Path

import torch

from padless.errors import UserError, first_line

DEVICE_FILES = Path("/dev")


def require_unix() -> None:
    if sys.platform == "win32":
        raise UserError("padless does not train on Windows, which lacks NCCL and Unix's signals. Use WSL 2.")


def wants_gpu() -> bool:
    """A GPU that is there but out of torch's reach is an error: on the CPU the run would seem to hang."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return False
    if torch.cuda.is_available():
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is Slurm's
    # The count comes from NVML, which answers under a driver that is too old for torch's CUDA.
    if not hidden and (torch.cuda.device_count() or any(DEVICE_FILES.glob("nvidia[0-9]*"))):
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:  # the first is that of a build without CUDA
            raise _unusable(error) from error
        return True
    return False


def prepare_gpu(device: torch.device) -> None:
    try:
        (torch.ones(1, device=device) + 1).item()  # fails on a card that this build has no kernels for
    except RuntimeError as error:
        if "out of memory" in str(error) or "busy" in str(error):
            raise UserError(f"Another process has {device}: {first_line(error)}") from error
        raise _unusable(error) from error
    # On an H100 SDPA prefers cuDNN, which plans for each new shape, and nearly every microbatch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)


def free_gpu_memory(device: torch.device) -> int:
    """In bytes, with what torch holds and does not use."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _unusable(error: Exception) -> UserError:
    return UserError(
        f"This machine has a GPU, but torch {torch.__version__} cannot use it: {first_line(error)}\n"
        "Install a build of torch that suits the card and its driver, or update the driver. "
        "To run on the CPU, set CUDA_VISIBLE_DEVICES=-1."
    )
