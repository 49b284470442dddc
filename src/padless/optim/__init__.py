"""The optimizers, which update a model's fp32 master weights, and the learning-rate schedules."""

from padless.optim.custom import optimizer_class
from padless.optim.optimizer import Optimizer
from padless.optim.schedule import lr_multiplier

__all__ = ["Optimizer", "lr_multiplier", "optimizer_class"]
