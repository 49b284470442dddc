"""Peak memory: the allocator's on a GPU, the process's on a CPU."""

import sys
from pathlib import Path

import torch


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()  # which also completes the step that is being timed
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "linux":  # unlike getrusage's, this figure can be reset
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    import resource  # here, so that Windows gets as far as the message that is meant for it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
