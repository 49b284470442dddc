"""The `logger` group."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from padless.config.fields import choice
from padless.errors import UserError


@dataclass
class LoggerConfig:
    name: str = choice("local", "wandb", "tensorboard")
    mode: str = choice("auto", "online", "offline", "disabled")
    project: str = "padless"
    entity: str | None = None
    run_name: str | None = None  # null: the recipe and the overrides. In a sweep the overrides follow it
    group: str | None = None  # null: the sweep
    tags: list[str] = field(default_factory=list)

    def check(self) -> None:
        if self.name != "wandb" and (self.entity or self.project != LoggerConfig.project):
            raise UserError("logger.project and logger.entity need logger=wandb.")
        if self.name != "wandb" and (self.run_name or self.group or self.tags):
            raise UserError(
                "logger.run_name, logger.group and logger.tags need logger=wandb. "
                "Elsewhere a run goes by its folder, hydra.run.dir."
            )
        if self.name == "tensorboard" and self.mode != "auto":
            raise UserError("logger.mode needs logger=wandb.")
        if self.name == "tensorboard" and not find_spec("tensorboard"):
            raise UserError("logger=tensorboard needs TensorBoard: pip install 'padless[tensorboard]'")
