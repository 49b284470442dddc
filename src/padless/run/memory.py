"""MERGED: write this module's docstring."""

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
from padless.parallel.device import free_gpu_memory
from padless.parallel.ranks import Ranks
from padless.run.job import Job


def release_freed_pages() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reset_memory(device: torch.device) -> None:
    """The jobs of a sweep share a process. Each starts with its memory free and its own peak."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        release_freed_pages()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


@contextmanager
def explain_out_of_memory(cfg: RunConfig) -> Iterator[None]:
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


# MERGED: A run's GPUs: whether they can hold its state, and the token budget that is left.


def common_dtype(job: Job, ranks: Ranks) -> torch.dtype:
    """Under `auto`, bf16 only if every rank's device has it."""
    dtypes = ranks.gather(compute_dtype(job.cfg.train.precision, ranks.device))
    return torch.float32 if torch.float32 in dtypes else torch.bfloat16


@dataclass(frozen=True)
class GpuMemory:
    """Sizes are bytes, and the least of any rank, because all ranks must make one plan."""

    footprint: MemoryEstimate
    total: int
    free: int  # before the policy loads

    @classmethod
    def of(cls, job: Job, ranks: Ranks, dtype: torch.dtype) -> "GpuMemory | None":
        """None on a CPU."""
        if ranks.device.type != "cuda":
            return None
        footprint = job.footprint(dtype, ranks.size)
        own = torch.cuda.get_device_properties(ranks.device).total_memory, free_gpu_memory(ranks.device)
        gpu = cls(footprint, *map(min, zip(*ranks.gather(own))))
        if footprint.state_bytes > gpu.free:
            raise UserError(f"This run needs {gpu}. {footprint.advice(gpu.free)}")
        return replace(gpu, footprint=footprint.keep_gathered_if_possible(gpu.total))

    def assuming(self, **changes: Any) -> "GpuMemory":
        """With those fields of the footprint changed."""
        return replace(self, footprint=replace(self.footprint, **changes))

    @property
    def token_budget(self) -> int:
        """By the total, so that it is the same from one run to the next, and in a dry run."""
        return self.footprint.token_budget(self.total)

    def __str__(self) -> str:
        return (
            f"{self.footprint}, and {self.free / GIB:,.1f} of the GPU's {self.total / GIB:,.1f} GiB are free"
        )

    @contextmanager
    def holding_state(self) -> Iterator[None]:
        """For what the estimate let through. A smaller microbatch would be no help."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            advice = self.footprint.advice(min(self.free, self.footprint.state_bytes))
            raise UserError(
                f"Out of memory while loading the models. This run needs {self}. {advice}"
            ) from error
