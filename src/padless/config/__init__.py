"""Typed schemas of everything under `conf/`."""

from padless.config.data import ColumnsConfig, DataConfig, SamplerConfig
from padless.config.engine import EngineConfig
from padless.config.env import EnvConfig
from padless.config.fields import choice, number, validate
from padless.config.logger import LoggerConfig
from padless.config.loss import DPOLossConfig, GRPOLossConfig, PolicyLossConfig, PPOLossConfig
from padless.config.model import LoraConfig, ModelConfig
from padless.config.reward import RewardConfig
from padless.config.run import (
    CheckpointConfig,
    MicrobatchConfig,
    OptimizerConfig,
    RolloutConfig,
    RunConfig,
    SchedulerConfig,
)

__all__ = [
    "CheckpointConfig",
    "ColumnsConfig",
    "DPOLossConfig",
    "DataConfig",
    "EngineConfig",
    "EnvConfig",
    "GRPOLossConfig",
    "LoggerConfig",
    "LoraConfig",
    "MicrobatchConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PPOLossConfig",
    "PolicyLossConfig",
    "RewardConfig",
    "RolloutConfig",
    "RunConfig",
    "SamplerConfig",
    "SchedulerConfig",
    "choice",
    "number",
    "validate",
]
