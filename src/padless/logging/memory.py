"""The peak-memory metrics of a training step."""

import os
import sys

import torch

from padless.parallel.device import peak_gpu_memory
from padless.worker.client import peak_resident_bytes, workers_peak_gib


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Return this rank's peak memory: the CUDA allocator's, or on a CPU that of the process and its workers.

    The workers, which run environments and reward functions, also get a metric of their own.
    """
    workers = workers_peak_gib()
    peak = peak_memory_gib(device) + (workers if device.type == "cpu" else 0)
    return {"perf/peak_memory_gib": peak} | ({"perf/worker_memory_gib": workers} if workers else {})


def peak_memory_gib(device: torch.device) -> float:
    """Return the peak memory of this process alone, on `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize()  # this also completes the step that is being timed
        return peak_gpu_memory(device) / 2**30
    if sys.platform == "linux":  # unlike getrusage's peak, this one can be reset between a sweep's jobs
        return peak_resident_bytes(os.getpid()) / 2**30
    import resource  # imported late, so that Windows reaches the error that says it is unsupported

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
