"""The sections that every recipe has."""

from dataclasses import dataclass, field

from padless.config.data import DataConfig, SamplerConfig
from padless.config.env import EnvConfig
from padless.config.evaluation import EvalConfig
from padless.config.fields import number
from padless.config.logger import LoggerConfig
from padless.config.model import LoraConfig, ModelConfig, TeacherConfig
from padless.config.reward import RewardConfig
from padless.config.rollout import EngineConfig, RolloutConfig
from padless.config.sources import DataSource, build_sources
from padless.config.train import (
    DistributedConfig,
    MicrobatchConfig,
    OptimizerConfig,
    PaddingConfig,
    SchedulerConfig,
    TrainConfig,
)
from padless.errors import UserError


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
    def parts(self) -> dict[str, DataSource]:
        """The run's data, or each source of its mix, and then its evaluation sets."""
        return build_sources(self.data, self.reward, self.env, self.eval)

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
