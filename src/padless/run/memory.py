"""MERGED: write this module's docstring."""

import ctypes
import gc
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from padless.config import RunConfig
from padless.errors import UserError


def release_freed_pages() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def forget_earlier_jobs(device: torch.device) -> None:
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
def explaining_memory(cfg: RunConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "generate" for frame in frames):
            advice = "while generating. Lower rollout.cache_gib or rollout.max_new_tokens"
        else:
            key = "microbatch.size" if cfg.microbatch.size else "microbatch.max_tokens"
            advice = f"in training. Lower {key} or data.max_length, or set train.gradient_checkpointing=true"
        explained = UserError(f"Out of memory {advice}.")
        vars(explained).update(vars(error))  # what `failed_on_all_ranks` found
        raise explained from error
