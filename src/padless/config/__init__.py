"""Typed schemas of everything under `conf/`."""

from padless.config.data import ColumnsConfig, DataConfig, SamplerConfig
from padless.config.env import EnvConfig
from padless.config.fields import choice, number, validate
from padless.config.logger import LoggerConfig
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
from padless.config.run import CheckpointConfig, RunConfig
from padless.config.train import MicrobatchConfig, OptimizerConfig, SchedulerConfig

__all__ = [
    "CheckpointConfig",
    "ColumnsConfig",
    "DPOLossConfig",
    "DataConfig",
    "DistillLossConfig",
    "EngineConfig",
    "EnvConfig",
    "GRPOLossConfig",
    "KTOLossConfig",
    "LoggerConfig",
    "LoraConfig",
    "MicrobatchConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PPOLossConfig",
    "PolicyLossConfig",
    "RewardConfig",
    "RewardModelLossConfig",
    "RolloutConfig",
    "RunConfig",
    "SamplerConfig",
    "SchedulerConfig",
    "TeacherConfig",
    "choice",
    "number",
    "validate",
]
