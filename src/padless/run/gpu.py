"""A run's GPUs: whether they can hold its state, and the token budget that is left."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from padless.errors import UserError
from padless.machine import free_gpu_memory
from padless.model.footprint import GIB, Footprint
from padless.model.loading import compute_dtype
from padless.parallel.ranks import Ranks
from padless.run.job import Job


def common_dtype(job: Job, ranks: Ranks) -> torch.dtype:
    """Under `auto`, bf16 only if every rank's device has it."""
    dtypes = ranks.gather(compute_dtype(job.cfg.train.precision, ranks.device))
    return torch.float32 if torch.float32 in dtypes else torch.bfloat16


@dataclass(frozen=True)
class Gpu:
    """Sizes are bytes, and the least of any rank, because all ranks must make one plan."""

    footprint: Footprint
    total: int
    free: int  # before the policy loads

    @classmethod
    def of(cls, job: Job, ranks: Ranks, dtype: torch.dtype) -> "Gpu | None":
        """None on a CPU."""
        if ranks.device.type != "cuda":
            return None
        footprint = job.footprint(dtype, ranks.size)
        own = torch.cuda.get_device_properties(ranks.device).total_memory, free_gpu_memory(ranks.device)
        gpu = cls(footprint, *map(min, zip(*ranks.gather(own))))
        if footprint.state > gpu.free:
            raise UserError(f"This run needs {gpu}. {footprint.advice(gpu.free)}")
        return replace(gpu, footprint=footprint.gathering_once(gpu.total))

    def assuming(self, **changes: Any) -> "Gpu":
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
            advice = self.footprint.advice(min(self.free, self.footprint.state))
            raise UserError(
                f"Out of memory while loading the models. This run needs {self}. {advice}"
            ) from error
