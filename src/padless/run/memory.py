"""Measures GPU memory, frees memory between the runs of a sweep, and explains out-of-memory errors."""

import ctypes
import gc
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from padless.config import ModelConfig, OptimizerConfig, RunConfig, validate
from padless.errors import UserError
from padless.model.loading import build_meta_model, compute_dtype
from padless.model.lora.apply import add_lora
from padless.model.lora.token_rows import add_token_rows
from padless.model.memory_estimate import ADAMW_BYTES, GIB, MemoryEstimate, TeacherSize
from padless.model.multimodal import drop_kept_towers
from padless.model.parameters import freeze_and_check
from padless.model.vision.tower import build_meta_tower
from padless.optim import optimizer_class
from padless.parallel.device import free_gpu_memory, reset_peak_gpu_memory
from padless.parallel.ranks import Ranks
from padless.run.job import Job

TOWER_CALLS = ("_run_tower", "backward")  # the functions of `model/vision/` that run the vision tower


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

    def fit(self, estimate: MemoryEstimate) -> "GpuMemory":
        """Return a copy with this estimate, or raise if its weights and optimizer state cannot fit."""
        gpu = replace(self, estimate=replace(estimate, stays_gathered=False))
        if gpu.estimate.state_bytes > gpu.free:
            raise UserError(f"This run needs {gpu}. {gpu.estimate.advice(gpu.free)}")
        return replace(gpu, estimate=gpu.estimate.keep_gathered_if_possible(gpu.total))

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


@dataclass
class RecipeModels:
    """The models that a recipe has asked `run.models` for, as far as their memory goes."""

    job: Job
    optimizers: dict[str, OptimizerConfig] = field(default_factory=dict)  # by the trained model's name
    references: int = 0
    moving_references: int = 0  # these are among the `references` too
    teachers: list[ModelConfig] = field(default_factory=list)  # those that the config has no section for

    def add_critic(self, lr: float) -> str:
        """Count a critic, and return its name."""
        count = sum(name != "policy" for name in self.optimizers)
        name = f"critic_{count + 1}" if count else "critic"
        self.optimizers[name] = replace(self.job.cfg.optimizer, lr=lr)
        return name

    def set_optimizer(self, name: str, optimizer: Any, **settings: Any) -> OptimizerConfig:
        """Count another optimizer for the trained model `name`, and return its config."""
        cfg = self.optimizers.get(name, self.job.cfg.optimizer).switch_to(optimizer, **settings)
        validate(cfg, "optimizer.")
        self.optimizers[name] = cfg
        return cfg

    def count_in(self, estimate: MemoryEstimate) -> MemoryEstimate:
        """Return the estimate with these models. Those that it expects already are not counted twice."""
        cfg = self.job.cfg
        if cfg.eval_only:
            return estimate
        expected = ["policy", "critic"][: len(estimate.optimizer_bytes)]
        optimizers = dict.fromkeys(expected, cfg.optimizer) | self.optimizers
        teachers = (TeacherSize.from_source(source, self.job.loads_tower) for source in self.teachers)
        return replace(
            estimate,
            optimizer_bytes=tuple(map(self._bytes_per_weight, optimizers.values())),
            references=max(self.references, estimate.references),
            moving_references=self.moving_references,
            teachers=(*estimate.teachers[: len(cfg.teachers)], *teachers),
        )

    def validate(self) -> None:
        """Raise, without loading weights, if a glob matches nothing or the optimizer cannot be built."""
        cfg = self.job.cfg
        if cfg.model.freeze or cfg.optimizer != OptimizerConfig(lr=cfg.optimizer.lr):
            optimizer_class(cfg.optimizer).bytes_per_weight(cfg.optimizer, self._meta_model)

    @cached_property
    def _meta_model(self) -> Any:
        """The policy on the meta device, with the parameters that a run adds and freezes."""
        cfg = self.job.cfg
        model = build_meta_model(cfg.model, self.job.model_config)
        if self.job.loads_tower:
            drop_kept_towers(model)
        if cfg.lora.rank:
            add_lora(model, cfg.lora, cfg.seed)
            add_token_rows(model, [0] if cfg.lora.tokens else [])
        if not self.job.spec.can_generate:
            model.score = nn.Linear(1, 1, bias=False, device="meta")
        tower = build_meta_tower(cfg.model) if self.job.trains_vision else None
        freeze_and_check([model, tower] if tower else model, cfg)
        return model

    def _bytes_per_weight(self, optimizer: OptimizerConfig) -> float:
        if optimizer.name == "adamw" and not optimizer._target_:  # which needs no model to be built
            return ADAMW_BYTES
        return optimizer_class(optimizer).bytes_per_weight(optimizer, self._meta_model)


def measure_gpu_memory(job: Job, ranks: Ranks, dtype: torch.dtype) -> GpuMemory | None:
    """Return the GPUs' memory, or None on a CPU. Raise if the weights and optimizer state cannot fit."""
    if ranks.device.type != "cuda":
        return None
    estimate = RecipeModels(job).count_in(job.estimate_memory(dtype, ranks.size))
    total = torch.cuda.get_device_properties(ranks.device).total_memory
    totals, frees = zip(*ranks.gather((total, free_gpu_memory(ranks.device))))
    return GpuMemory(estimate, min(totals), min(frees)).fit(estimate)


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
        if any(
            Path(frame.filename).match("padless/model/vision/*") and frame.name in TOWER_CALLS
            for frame in frames
        ):
            advice = "in the vision tower. Make the images smaller with data.image_kwargs"
            if cfg.model.train_vision and not cfg.train.gradient_checkpointing:
                advice += ", or set train.gradient_checkpointing=true"
        elif any(frame.name == "generate" for frame in frames):
            advice = "while generating. Lower rollout.cache_gib or rollout.max_new_tokens"
        else:
            key = "microbatch.size" if cfg.microbatch.size else "microbatch.max_tokens"
            advice = f"in training. Lower {key} or data.max_length, or set train.gradient_checkpointing=true"
        raise UserError(f"Out of memory {advice}.") from error
