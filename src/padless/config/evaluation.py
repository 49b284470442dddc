"""The `eval` section."""

from dataclasses import dataclass

from padless.config.fields import number
from padless.errors import UserError


@dataclass
class EvalConfig:
    every: int | None = number(50, at_least=0)  # 0 or null: only at the start and the end
    temperature: float = number(0.0, at_least=0)
    samples: int = number(1, at_least=1)
    max_examples: int | None = number(None, at_least=0)
    reference: str | None = None  # under eval_only, the model that this one was trained from

    def check(self) -> None:
        if self.samples > 1 and self.temperature == 0:
            raise UserError("eval.samples above 1 needs eval.temperature above 0: greedy samples are equal.")
