"""Measures GPU memory, frees memory between the runs of a sweep, and explains out-of-memory errors."""

import ctypes
import gc
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from padless.config import RunConfig
from padless.errors import UserError
from padless.model.loading import compute_dtype
from padless.model.memory_estimate import GIB, MemoryEstimate
from padless.parallel.device import free_gpu_memory, reset_peak_gpu_memory
from padless.parallel.ranks import Ranks
from padless.run.job import Job


@dataclass(frozen=True)
class GpuMemory:
    """The memory that a run needs on each GPU, and the memory of its smallest GPU. Equal on all ranks."""

    estimate: MemoryEstimate
    total: int  # bytes
    free: int  # bytes, before the policy loads

    @property
    def token_budget(self) -> int:
        """The default `microbatch.max_tokens`. It uses total and not free memory, to be reproducible."""
        return self.estimate.token_budget(self.total)

    def assuming(self, **changes: Any) -> "GpuMemory":
        """Return a copy in which the keyword arguments replace fields of the memory estimate."""
        return replace(self, estimate=replace(self.estimate, **changes))

    def __str__(self) -> str:
        return (
            f"{self.estimate}, and {self.free / GIB:,.1f} of the GPU's {self.total / GIB:,.1f} GiB are free"
        )

    @contextmanager
    def explain_out_of_memory_while_loading(self) -> Iterator[None]:
        """Reword an out-of-memory error from loading models, where a smaller microbatch would not help."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            advice = self.estimate.advice(min(self.free, self.estimate.state_bytes))
            raise UserError(
                f"Out of memory while loading the models. This run needs {self}. {advice}"
            ) from error


def measure_gpu_memory(job: Job, ranks: Ranks, dtype: torch.dtype) -> GpuMemory | None:
    """Return the GPUs' memory, or None on a CPU. Raise if the weights and optimizer state cannot fit."""
    if ranks.device.type != "cuda":
        return None
    estimate = job.estimate_memory(dtype, ranks.size)
    total = torch.cuda.get_device_properties(ranks.device).total_memory
    totals, frees = zip(*ranks.gather((total, free_gpu_memory(ranks.device))))
    gpu = GpuMemory(estimate, min(totals), min(frees))
    if estimate.state_bytes > gpu.free:
        raise UserError(f"This run needs {gpu}. {estimate.advice(gpu.free)}")
    return replace(gpu, estimate=estimate.keep_gathered_if_possible(gpu.total))


def common_dtype(job: Job, ranks: Ranks) -> torch.dtype:
    """Resolve `train.precision`. `auto` gives bf16 only if every rank's device supports it."""
    dtypes = ranks.gather(compute_dtype(job.cfg.train.precision, ranks.device))
    return torch.float32 if torch.float32 in dtypes else torch.bfloat16


def reset_memory(device: torch.device) -> None:
    """Free the memory that earlier runs in this process left, and reset the peak-memory counter."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        reset_peak_gpu_memory(device)
    elif sys.platform == "linux":
        release_freed_pages()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size


def release_freed_pages() -> None:
    """Make glibc's allocator return its unused memory to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def explain_out_of_memory(cfg: RunConfig) -> Iterator[None]:
    """Turn torch's out-of-memory error into a `UserError` that names the config keys to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "generate" for frame in frames):
            advice = "while generating. Lower rollout.cache_gib or rollout.max_new_tokens"
        else:
            key = "microbatch.size" if cfg.microbatch.size else "microbatch.max_tokens"
            advice = f"in training. Lower {key} or data.max_length, or set train.gradient_checkpointing=true"
        raise UserError(f"Out of memory {advice}.") from error
