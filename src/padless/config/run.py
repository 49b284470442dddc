"""The sections that every recipe has."""

import math
from dataclasses import dataclass, field, replace

from padless.config.data import DataConfig, SamplerConfig
from padless.config.engine import EngineConfig
from padless.config.env import EnvConfig
from padless.config.evaluation import EvalConfig
from padless.config.fields import choice, number
from padless.config.logger import LoggerConfig
from padless.config.model import LoraConfig, ModelConfig, TeacherConfig
from padless.config.parts import Part, parts_of
from padless.config.reward import RewardConfig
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
class RolloutConfig:
    group_size: int = number(1, at_least=1)
    temperature: float = number(1.0, above=0)
    max_new_tokens: int = number(256, at_least=1)
    stop: list[str] = field(default_factory=list)
    cache_gib: float | None = number(None, above=0)  # null: 2 on a CPU, half of what is free on a GPU
    forfeit: bool = True  # an episode that ends early gives up its turns, and gets the lowest reward

    def check(self) -> None:
        if "" in self.stop:
            raise UserError("rollout.stop cannot hold an empty string.")


@dataclass
class CheckpointConfig:
    every: int | None = number(100, at_least=0)  # also at the end; 0 or null: only when interrupted
    keep: int | None = number(2, at_least=1)  # null keeps all
    best: str | None = None  # keep and export the best checkpoint by this eval/* metric
    resume: str | None = None
    branch: str | None = None  # another run's checkpoint to start from
    accept_new_data: bool = False  # resume although the training data's tokens differ
    accept_new_code: bool = False  # resume although the reward or the recipe was edited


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


@dataclass
class DryRunConfig:
    ranks: int | None = number(None, at_least=1)  # null: as launched
    gpu_gib: float | None = number(None, above=0)  # plan for GPUs with so much memory; null: this device
    completion_length: int | None = number(None, at_least=1)  # null: uniform up to rollout.max_new_tokens


@dataclass
class RunConfig:
    """A recipe's schema adds its `loss`, and any keys of its own, to these."""

    seed: int = number(0, at_least=0, below=2**32)
    dry_run: bool = False
    eval_only: bool = False
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    padding: PaddingConfig = field(default_factory=PaddingConfig)
    microbatch: MicrobatchConfig = field(default_factory=MicrobatchConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    assume: DryRunConfig = field(default_factory=DryRunConfig)

    def check(self) -> None:
        if self.dry_run and self.eval_only:
            raise UserError("Choose one of dry_run and eval_only.")
        if self.eval.reference and not self.eval_only:
            raise UserError("eval.reference needs eval_only=true. In training it is the starting model.")
        for key in ("resume", "branch"):
            if getattr(self.checkpoint, key) and (self.dry_run or self.eval_only):
                raise UserError(
                    f"checkpoint.{key} continues training; it cannot be used with dry_run or eval_only."
                )
        if self.data.source == "env" and not self.env.active:
            raise UserError("data=env takes its prompts from an environment. Choose one with env=.")
        self._check_parts()
        if self.engine.is_remote:
            self._check_sampling_on_servers()
        if self.assume != DryRunConfig() and not self.dry_run:
            raise UserError("assume.* needs dry_run=true.")

    @property
    def teachers(self) -> dict[str, ModelConfig]:
        """By their sections' names. They are checked and counted before any weights load."""
        return {name: each.source for name, each in vars(self).items() if isinstance(each, TeacherConfig)}

    @property
    def parts(self) -> dict[str, Part]:
        """The run's data, or each source of its mix, and then its evaluation sets."""
        return parts_of(self.data, self.reward, self.env, self.eval)

    def _check_parts(self) -> None:
        parts = self.parts.values()
        if all(part.is_set for part in parts) and not (parts and self.eval_only):
            raise UserError("data=mix needs sources, such as '+data.sources.math={path:math.csv,weight:2}'.")
        # `eval_only` falls back on f1 by itself.
        has_reward = bool(self.reward.weights) and not (self.eval_only and self.reward.weights == {"f1": 1})
        for section, is_chosen in (("reward", has_reward), ("env", self.env.active)):
            if is_chosen and all(section in part.own for part in parts):
                raise UserError(
                    f"No source would use the run's {section}: each has its own, or its built-in task's. "
                    f"Pass {section}=none, or set data.sources.<name>.{section}."
                )

    def _check_sampling_on_servers(self) -> None:
        if self.rollout.cache_gib:
            raise UserError("rollout.cache_gib needs engine=local. A server sizes its own cache.")
        for key, value in (("rollout", self.rollout.temperature), ("eval", self.eval.temperature)):
            if value and not 0.01 <= value <= 2:
                raise UserError(
                    f"vLLM samples at temperatures from 0.01 to 2, and {key}.temperature is {value}."
                )
