"""The `logger` group."""

from dataclasses import dataclass

from padless.config.fields import choice
from padless.errors import UserError


@dataclass
class LoggerConfig:
    name: str = choice("local", "wandb")
    mode: str = choice("auto", "online", "offline", "disabled")
    project: str = "padless"
    entity: str | None = None

    def check(self) -> None:
        if self.name != "wandb" and (self.entity or self.project != LoggerConfig.project):
            raise UserError("logger.project and logger.entity need logger=wandb.")
