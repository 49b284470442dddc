"""Schemas of the sections that control the update: batching, layout, optimizer, schedule and sharding."""

import math
from dataclasses import dataclass, replace

from padless.config.fields import Resume, choice, number, setting
from padless.errors import UserError


@dataclass
class PaddingConfig:
    """How a microbatch's sequences are laid out in its tensors."""

    name: str = choice(
        "auto",
        "global",
        "per_microbatch",
        "packed",
        "shared_prefix",
        help="How sequences are laid out in a microbatch. It never changes the loss or the gradient. Set it "
        "with `padding=`.",
    )


@dataclass
class MicrobatchConfig:
    """How a step's batch is cut into forward passes. This changes only speed and memory."""

    name: str = choice(
        "tokens",
        "fixed",
        help="Whether microbatches are limited by tokens or by sequences. Set it with `microbatch=`.",
    )
    max_tokens: int | None = number(
        None,
        at_least=1,
        help="The token budget: the most positions that one microbatch computes, padding included. Lower it "
        "to save memory. null picks one that suits the device.",
    )
    size: int | None = number(
        None, at_least=1, help="For `microbatch=fixed`, the number of sequences, or pairs, in a microbatch."
    )
    sort: bool = setting(
        True,
        help="Put sequences of similar length, or with the same prefix, in the same microbatch. false keeps "
        "the batch's order, and shares no prefix between microbatches.",
    )

    def check(self) -> None:
        if (self.name == "fixed") != (self.size is not None):
            raise UserError("microbatch.size and microbatch=fixed go together.")
        if self.name == "fixed" and self.max_tokens is not None:
            raise UserError("microbatch.max_tokens needs microbatch=tokens.")


@dataclass
class TrainConfig:
    """The size, number and precision of the training steps."""

    batch_size: int = number(
        16,
        at_least=1,
        help="The number of examples, pairs or prompts in a step, in total over all ranks (processes). There "
        "is no gradient accumulation to set. On little data the default is halved, down to 8, until an epoch "
        "has 20 steps, unless `train.max_steps` is set.",
    )
    max_steps: int | None = number(
        None,
        at_least=0,
        resume=Resume.FREE,
        help="The number of steps to train for, with as many epochs as that takes. null uses `train.epochs`.",
    )
    epochs: int = number(
        1,
        at_least=1,
        resume=Resume.FREE,
        help="The number of passes over the data, if `train.max_steps` is null.",
    )
    count_resampled: bool = setting(
        False,
        help="Count the extra batches that a step draws, as DAPO does, towards `train.epochs`. The run and "
        "its schedule then shorten as it goes.",
    )
    minibatches: int = number(
        1,
        at_least=1,
        help="Split each step's batch into this many minibatches, with one optimizer update for each. An "
        "example, pair or group is never split.",
    )
    update_epochs: int = number(1, at_least=1, help="The number of passes over each step's minibatches.")
    precision: str = choice(
        "auto",
        "fp32",
        "bf16",
        resume=Resume.FREE,
        help="The dtype to compute in. `auto` is bf16 where the hardware has it. Master weights and gradient "
        "sums are always fp32.",
    )
    max_grad_norm: float | None = number(
        1.0, above=0, help="Clip the gradient to this norm. null turns clipping off."
    )
    gradient_checkpointing: bool = setting(
        False, resume=Resume.FREE, help="Recompute each block in the backward pass, to save memory."
    )
    compile: bool | str = choice(
        "auto",
        True,
        False,
        resume=Resume.FREE,
        help="Apply `torch.compile` to each block and the LM head. `auto` compiles on a GPU if the run is "
        "long enough to repay it.",
    )
    max_steps_without_signal: int | None = number(
        20,
        at_least=1,
        resume=Resume.FREE,
        help="Stop an RL run if, in each of its first this many steps, every group's rewards were equal or "
        "the gradient was zero, or if this many steps in a row have no score at all. null never stops.",
    )


@dataclass
class OptimizerConfig:
    """The optimizer and its hyperparameters."""

    name: str = choice("adamw", help="The optimizer. Set it with `optimizer=`.")
    lr: float = number(
        1e-5,
        at_least=0,
        help="The peak learning rate. Under LoRA the default is ten times higher, because adapters start at "
        "zero and have few weights.",
    )
    beta1: float = number(0.9, at_least=0, below=1, help="The decay rate of AdamW's first moment.")
    beta2: float = number(0.999, at_least=0, below=1, help="The decay rate of AdamW's second moment.")
    eps: float = number(1e-8, above=0, help="The term that AdamW adds to its denominator.")
    weight_decay: float = number(0.0, at_least=0, help="The weight decay. It applies to matrices only.")


@dataclass
class SchedulerConfig:
    """The learning-rate schedule."""

    name: str = choice(
        "cosine",
        "constant",
        "linear",
        help="The learning-rate schedule after the warm-up. Schedules count steps, not optimizer updates. "
        "Set it with `scheduler=`.",
    )
    warmup_steps: int = number(
        0, at_least=0, help="The number of warm-up steps. Setting it replaces the default warm-up ratio."
    )
    warmup_ratio: float = number(
        0.0, at_least=0, below=1, help="The share of the run's steps that warm up, rounded up to a step."
    )
    final_fraction: float = number(
        0.1, at_least=0, below=1, help="The share of `optimizer.lr` that `cosine` and `linear` decay towards."
    )

    def check(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise UserError("Choose one of scheduler.warmup_steps and scheduler.warmup_ratio.")

    def in_steps(self, steps: int) -> "SchedulerConfig":
        """Return a copy in which `warmup_ratio` is converted to `warmup_steps`, for a run of `steps`."""
        ratio_steps = math.ceil(round(self.warmup_ratio * steps, 6))
        return replace(self, warmup_steps=self.warmup_steps or ratio_steps, warmup_ratio=0.0)


@dataclass
class DistributedConfig:
    """How the models are spread over the ranks."""

    name: str = choice(
        "fsdp", "hsdp", "ddp", help="How the models are spread over the ranks. Set it with `distributed=`."
    )
    shard_size: int | None = number(
        None,
        at_least=1,
        help="For `distributed=hsdp`, the number of neighbouring ranks that share one copy of the model. It "
        "must divide the number of ranks. null is the ranks of one machine.",
    )
    cpu_offload: bool = setting(
        False,
        help="Keep the weight shards and the optimizer state in host memory. It needs `padless launch`, even "
        "for one process.",
    )

    def check(self) -> None:
        if self.cpu_offload and self.name == "ddp":
            raise UserError("distributed.cpu_offload needs distributed=fsdp or distributed=hsdp.")
        if self.shard_size and self.name != "hsdp":
            raise UserError("distributed.shard_size needs distributed=hsdp.")

    def shards(self, ranks: int) -> bool:
        """Return whether FSDP wraps the models in a run on that many ranks."""
        return self.name != "ddp" and ((self.shard_size or ranks) > 1 or self.cpu_offload)
