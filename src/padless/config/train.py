"""MERGED: write this module's docstring."""

import math
from dataclasses import dataclass, replace

from padless.config.fields import choice, number
from padless.errors import UserError


@dataclass
class PaddingConfig:
    name: str = choice("auto", "global", "per_microbatch", "packed", "shared_prefix")


@dataclass
class MicrobatchConfig:
    name: str = choice("tokens", "fixed")
    max_tokens: int | None = number(None, at_least=1)  # null suits the device
    size: int | None = number(None, at_least=1)
    sort: bool = True

    def check(self) -> None:
        if (self.name == "fixed") != (self.size is not None):
            raise UserError("microbatch.size and microbatch=fixed go together.")
        if self.name == "fixed" and self.max_tokens is not None:
            raise UserError("microbatch.max_tokens needs microbatch=tokens.")


@dataclass
class TrainConfig:
    batch_size: int = number(16, at_least=1)
    max_steps: int | None = number(None, at_least=0)
    epochs: int = number(1, at_least=1)
    count_resampled: bool = False  # whether a step's further batches, as DAPO draws them, use up the epochs
    minibatches: int = number(1, at_least=1)
    update_epochs: int = number(1, at_least=1)
    precision: str = choice("auto", "fp32", "bf16")
    max_grad_norm: float | None = number(1.0, above=0)
    gradient_checkpointing: bool = False
    compile: bool | str = choice("auto", True, False)  # auto: where a run on a GPU is long enough to repay it
    max_steps_without_signal: int | None = number(20, at_least=1)  # in RL, at the start; null never stops


@dataclass
class OptimizerConfig:
    name: str = choice("adamw")
    lr: float = number(1e-5, at_least=0)
    beta1: float = number(0.9, at_least=0, below=1)
    beta2: float = number(0.999, at_least=0, below=1)
    eps: float = number(1e-8, above=0)
    weight_decay: float = number(0.0, at_least=0)


@dataclass
class SchedulerConfig:
    name: str = choice("cosine", "constant", "linear")
    warmup_steps: int = number(0, at_least=0)
    warmup_ratio: float = number(0.0, at_least=0, below=1)  # of the run's steps
    final_fraction: float = number(0.1, at_least=0, below=1)  # of optimizer.lr, where a decay ends

    def check(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise UserError("Choose one of scheduler.warmup_steps and scheduler.warmup_ratio.")

    def in_steps(self, steps: int) -> "SchedulerConfig":
        """With the warm-up of a run of that length as `warmup_steps`."""
        ratio_steps = math.ceil(round(self.warmup_ratio * steps, 6))
        return replace(self, warmup_steps=self.warmup_steps or ratio_steps, warmup_ratio=0.0)


@dataclass
class DistributedConfig:
    name: str = choice("fsdp", "hsdp", "ddp")
    shard_size: int | None = number(None, at_least=1)  # the ranks that share one copy; null: a machine's
    cpu_offload: bool = False

    def check(self) -> None:
        if self.cpu_offload and self.name == "ddp":
            raise UserError("distributed.cpu_offload needs distributed=fsdp or distributed=hsdp.")
        if self.shard_size and self.name != "hsdp":
            raise UserError("distributed.shard_size needs distributed=hsdp.")

    def shards(self, ranks: int) -> bool:
        return self.name != "ddp" and ((self.shard_size or ranks) > 1 or self.cpu_offload)
