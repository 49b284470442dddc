"""The `model` and `lora` groups."""

from dataclasses import dataclass, field
from typing import Any

from padless.config.fields import number
from padless.errors import UserError


@dataclass
class ModelConfig:
    name_or_path: str = "???"
    revision: str | None = None
    trust_remote_code: bool = False
    base: str | None = None  # for an adapter, in place of the base that it names
    base_revision: str | None = None


@dataclass
class LoraConfig:
    rank: int = number(0, at_least=0)  # 0 trains all weights
    alpha: float = number(32.0, above=0)
    target_modules: Any = "all-linear"  # or a list of module names
    modules_to_save: list[str] = field(default_factory=list)

    def check(self) -> None:
        if not self.rank and self != LoraConfig():
            raise UserError("lora.alpha, lora.target_modules and lora.modules_to_save need lora=default.")
