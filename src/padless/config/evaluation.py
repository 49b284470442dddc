"""The `eval` section."""

from dataclasses import dataclass, field
from typing import Any

from padless.config.fields import number
from padless.errors import UserError


@dataclass
class EvalConfig:
    every: int | None = number(50, at_least=0)  # 0 or null: only at the start and the end
    temperature: float = number(0.0, at_least=0)
    top_k: int | None = number(None, at_least=1)
    top_p: float | None = number(None, above=0)
    max_new_tokens: int | None = number(None, at_least=1)  # null: rollout.max_new_tokens
    samples: int = number(1, at_least=1)
    max_examples: int | None = number(None, at_least=0)
    reference: str | None = None  # under eval_only, the model that this one was trained from
    sets: dict[str, Any] = field(default_factory=dict)  # by name: see `parts.py`

    def check(self) -> None:
        if self.samples > 1 and self.temperature == 0:
            raise UserError("eval.samples above 1 needs eval.temperature above 0: greedy samples are equal.")
        if self.top_p is not None and self.top_p > 1:
            raise UserError(f"eval.top_p is a probability, at most 1, not {self.top_p:g}.")
        for key in ("top_k", "top_p"):
            if getattr(self, key) is not None and self.temperature == 0:
                raise UserError(f"eval.{key} needs eval.temperature above 0: greedy decoding ignores it.")
