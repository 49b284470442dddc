"""The config's dataclasses. Each field states its help, its allowed values and if a resume may change it."""

from padless.config.data import ColumnsConfig, DataConfig, SamplerConfig
from padless.config.env import EnvConfig
from padless.config.fields import Resume, choice, number, setting, validate
from padless.config.generate import GenerateConfig
from padless.config.loss import (
    DistillLossConfig,
    DPOLossConfig,
    GRPOLossConfig,
    KTOLossConfig,
    PolicyLossConfig,
    PPOLossConfig,
    RewardModelLossConfig,
)
from padless.config.model import LoraConfig, ModelConfig, TeacherConfig
from padless.config.reward import RewardConfig
from padless.config.rollout import EngineConfig, RolloutConfig
from padless.config.run import CheckpointConfig, EvalConfig, LoggerConfig, RunConfig
from padless.config.train import MicrobatchConfig, OptimizerConfig, SchedulerConfig

__all__ = [
    "CheckpointConfig",
    "ColumnsConfig",
    "DPOLossConfig",
    "DataConfig",
    "DistillLossConfig",
    "EngineConfig",
    "EnvConfig",
    "EvalConfig",
    "GRPOLossConfig",
    "GenerateConfig",
    "KTOLossConfig",
    "LoggerConfig",
    "LoraConfig",
    "MicrobatchConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PPOLossConfig",
    "PolicyLossConfig",
    "Resume",
    "RewardConfig",
    "RewardModelLossConfig",
    "RolloutConfig",
    "RunConfig",
    "SamplerConfig",
    "SchedulerConfig",
    "TeacherConfig",
    "choice",
    "number",
    "setting",
    "validate",
]
