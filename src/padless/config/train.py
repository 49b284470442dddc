"""Schemas of the sections that control the update: batching, padding, optimizer, schedule and sharding."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from padless.config.fields import Resume, choice, number, setting
from padless.errors import UserError


@dataclass
class PaddingConfig:
    """Whether a microbatch's sequences are padded, packed end to end, or packed with shared prefixes."""

    name: str = choice(
        "auto",
        "global",
        "per_microbatch",
        "packed",
        "shared_prefix",
        help="Whether a microbatch's sequences are padded or packed. It never changes the loss or the "
        "gradient. Set it with `padding=`.",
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
        help="The most tokens in one microbatch (one forward and backward pass), padding included. Lower it "
        "to save memory. null picks a value that suits the device.",
    )
    size: int | None = number(
        None,
        at_least=1,
        help="For `microbatch=fixed`, the number of sequences, or preference pairs, in a microbatch.",
    )
    sort: bool = setting(
        True,
        help="Put sequences of similar length, or with the same prefix, in the same microbatch. false keeps "
        "the batch's order, and shares no prefix between microbatches.",
    )

    def check(self) -> None:
        if (self.name == "fixed") != (self.size is not None):
            raise UserError("microbatch.size needs microbatch=fixed, and microbatch=fixed needs a size.")
        if self.name == "fixed" and self.max_tokens is not None:
            raise UserError("microbatch.max_tokens needs microbatch=tokens.")


@dataclass
class TrainConfig:
    """The size, number and precision of the training steps."""

    batch_size: int = number(
        16,
        at_least=1,
        help="The number of examples, preference pairs or prompts in a step, in total over all ranks "
        "(processes). There is no gradient accumulation to set. On a small dataset the default is halved, "
        "down to 8, until an epoch has 20 steps, unless `train.max_steps` is set.",
    )
    max_steps: int | None = number(
        None,
        at_least=0,
        resume=Resume.FREE,
        help="The number of steps to train for, with as many epochs as that takes. null uses `train.epochs`.",
    )
    epochs: float = number(
        1.0,
        above=0,
        resume=Resume.FREE,
        help="The number of passes over the data, if `train.max_steps` is null. A fraction such as 0.25 or "
        "1.5 is rounded up to a whole step.",
    )
    count_resampled: bool = setting(
        False,
        help="Count the extra prompts that a step samples (`loss.resample_rounds`) towards `train.epochs`. "
        "The run then has fewer steps, and the learning-rate schedule shortens to match.",
    )
    minibatches: int = number(
        1,
        at_least=1,
        help="Split each step's batch into this many minibatches, with one optimizer update for each. A "
        "preference pair, or the completions of one prompt, stay in one minibatch.",
    )
    update_epochs: int = number(
        1, at_least=1, help="The number of times that each step trains on its batch, like PPO's epochs."
    )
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
        False,
        resume=Resume.FREE,
        help="Recompute each transformer block in the backward pass, to save memory.",
    )
    compile: bool | str = choice(
        "auto",
        True,
        False,
        resume=Resume.FREE,
        help="Apply `torch.compile` to each transformer block and the LM head. `auto` compiles on a GPU if "
        "the run is long enough to win back the compile time.",
    )
    max_steps_without_signal: int | None = number(
        20,
        at_least=1,
        resume=Resume.FREE,
        help="Stop an RL run that cannot learn. With a value of N, it stops if each of its first N steps "
        "had a zero gradient or equal rewards within every group, or if N steps in a row got no reward at "
        "all. null never stops.",
    )


@dataclass
class OptimizerConfig:
    """The optimizer and its hyperparameters."""

    MUON_KEYS: ClassVar = ("momentum", "nesterov", "ns_steps", "adjust_lr_fn")
    SHARED_KEYS: ClassVar = ("lr", "weight_decay", "lr_scales")  # these mean the same for every optimizer

    name: str = choice("adamw", "adamw_8bit", "muon", help="The optimizer. Set it with `optimizer=`.")
    lr: float = number(
        1e-5,
        at_least=0,
        help="The peak learning rate. Under LoRA the default is ten times higher, because adapters start at "
        "zero and have few weights. With Muon it is ten times higher too.",
    )
    beta1: float = number(0.9, at_least=0, below=1, help="The decay rate of AdamW's first moment.")
    beta2: float = number(0.999, at_least=0, below=1, help="The decay rate of AdamW's second moment.")
    eps: float = number(1e-8, above=0, help="The term that AdamW adds to its denominator.")
    weight_decay: float = number(0.0, at_least=0, help="The weight decay. It applies to matrices only.")
    lr_scales: dict[str, float] = setting(
        {},
        help="Factors on the learning rate, by globs of parameter names, as in "
        "`'optimizer.lr_scales={*.mlp.*:0.5}'`. The factors of all globs that match a parameter multiply.",
    )
    momentum: float | None = number(None, at_least=0, below=1, help="Muon's momentum. null is 0.95.")
    nesterov: bool | None = setting(None, help="Whether Muon's momentum is Nesterov's. null is true.")
    ns_steps: int | None = number(
        None, at_least=1, below=100, help="The number of Muon's Newton-Schulz iterations. null is 5."
    )
    adjust_lr_fn: str | None = choice(
        None,
        "match_rms_adamw",
        "original",
        help="How Muon scales a matrix's learning rate by its shape, as in `torch.optim.Muon`. null is "
        "`match_rms_adamw`, with which one learning rate serves both Muon and AdamW.",
    )
    _target_: str | None = setting(
        None,
        help="The import path of a torch optimizer to use instead, such as `torch.optim.SGD`. Any further "
        "key under `optimizer`, as in `+optimizer.momentum=0.9`, is then a keyword argument for it.",
    )
    kwargs: dict[str, Any] = setting(
        {},
        help="Keyword arguments for `optimizer._target_`. You need this key only for an argument that "
        "clashes with a key above, as in `'optimizer.kwargs={eps:[null,0.01]}'`.",
    )

    def check(self) -> None:
        for glob, scale in self.lr_scales.items():
            if not 0 <= scale < math.inf:
                raise UserError(f"optimizer.lr_scales: the factor of {glob} must be at least 0, not {scale}.")
        if self._target_ and self.name != "adamw":
            raise UserError(f"Choose one of optimizer={self.name} and optimizer._target_.")
        if self.kwargs and not self._target_:
            raise UserError("optimizer.kwargs needs optimizer._target_.")
        for key in self.kwargs.keys() & {"lr", "weight_decay"}:
            raise UserError(f"Set optimizer.{key}, and not {key} in optimizer.kwargs.")
        if self.muon_options and self.name != "muon":
            raise UserError(f"optimizer.{next(iter(self.muon_options))} needs optimizer=muon.")

    def switch_to(self, optimizer: Any, **settings: Any) -> "OptimizerConfig":
        """Return the config of another optimizer, with this one's shared keys unless `settings` has them.

        `optimizer` is an option of `optimizer=`, or a torch optimizer's class or import path.
        """
        shared = {key: settings.pop(key, getattr(self, key)) for key in self.SHARED_KEYS}
        if isinstance(optimizer, str) and "." not in optimizer:
            return OptimizerConfig(optimizer, **shared, **settings)
        return OptimizerConfig(_target_=optimizer, kwargs=settings, **shared)

    @property
    def muon_options(self) -> dict[str, Any]:
        """The settings of Muon that are not null."""
        return {key: value for key in self.MUON_KEYS if (value := getattr(self, key)) is not None}


@dataclass
class SchedulerConfig:
    """The learning-rate schedule."""

    name: str = choice(
        "cosine",
        "constant",
        "linear",
        help="The learning-rate schedule after the warm-up. It advances once per step, even if a step has "
        "several optimizer updates. Set it with `scheduler=`.",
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
        """Return a copy with `warmup_ratio` converted to `warmup_steps`, for a run of `steps` steps."""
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
        help="For `distributed=hsdp`, the number of consecutive ranks over which one copy of the model is "
        "sharded. It must divide the number of ranks. null is the number of ranks on one machine.",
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
