"""Peak memory: the allocator's on a GPU, and on a CPU that of the process and its workers."""

import sys
from pathlib import Path

import torch

from padless.worker.process import workers_peak_gib


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Workers run the environment and the reward functions. On a GPU they have only their own figure."""
    workers = workers_peak_gib()
    peak = peak_memory_gib(device) + (workers if device.type == "cpu" else 0)
    return {"perf/peak_memory_gib": peak} | ({"perf/worker_memory_gib": workers} if workers else {})


def peak_memory_gib(device: torch.device) -> float:
    """Of this process alone."""
    if device.type == "cuda":
        torch.cuda.synchronize()  # which also completes the step that is being timed
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "linux":  # unlike getrusage's, this figure can be reset
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    import resource  # here, so that Windows gets as far as the message that is meant for it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
