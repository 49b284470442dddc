"""The `data` and `sampler` groups."""

from dataclasses import dataclass, field
from typing import Any

from padless.config.fields import choice, number
from padless.errors import UserError


@dataclass
class ColumnsConfig:
    prompt: str | None = None
    completion: str | None = None
    answer: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    messages: str | None = None


@dataclass
class DataConfig:
    source: str = choice("cities", "file", "hub")
    path: str | None = None
    eval_path: str | None = None
    name: str | None = None
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    max_length: int = number(2048, at_least=2)
    chat_template: str = "auto"
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    prompt_template: str | None = None
    size: int = number(160, at_least=1)  # training examples of the built-in task


@dataclass
class SamplerConfig:
    name: str = choice("shuffled", "sequential", "bucketed")
    seed: int = number(0, at_least=0)
    num_buckets: int | None = number(None, at_least=1)

    def check(self) -> None:
        if self.num_buckets is not None and self.name != "bucketed":
            raise UserError("sampler.num_buckets needs sampler=bucketed.")
