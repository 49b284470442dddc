"""Whether a run has a balancing loss, and where its model's routers are. The config alone says both."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.loading import empty_model

KEY = "router_aux_loss_coef"


@dataclass(frozen=True)
class Routers:
    logits_at: dict[str, int]  # each router's name, and where its output has the logits
    top_k: int
    coefficient: float

    def __str__(self) -> str:
        return f"load-balancing loss at model.{KEY}={self.coefficient:g}"

    @classmethod
    def to_balance(cls, source: ModelConfig, config: Any, by_default: bool) -> "Routers | None":
        """A coefficient of null stands for the config's if `by_default`, and else for none."""
        text, given = config.get_text_config(), source.router_aux_loss_coef
        coefficient = getattr(text, KEY, None) if given is None and by_default else given
        if not coefficient:
            return None
        model = empty_model(source, config)
        if logits_at := _find_routers(model) if _defines_balancing(text) else {}:
            return cls(logits_at, text.num_experts_per_tok, coefficient)
        if given:
            why = "has no such loss in transformers" if has_experts(model) else "is not a mixture of experts"
            raise UserError(
                f"model.{KEY} weighs a load-balancing loss, but {source.name_or_path} {why}. Leave it out."
            )
        return None


def _defines_balancing(text_config: Any) -> bool:
    """Others mostly balance by a bias, so their logits do not say who is picked. Nor do Doge's."""
    return hasattr(type(text_config), KEY) and text_config.model_type != "doge"


def has_experts(model: nn.Module) -> bool:
    return any(type(part).__name__.endswith("Experts") for part in model.modules())


def _find_routers(model: Any) -> dict[str, int]:
    """The modules that transformers itself records under `output_router_logits`."""
    from transformers.utils.output_capturing import OutputRecorder

    declared = (getattr(part, "can_record_outputs", {}).get("router_logits") for part in model.modules())
    recorder = next(filter(None, declared), None)
    if recorder is None and model.config.model_type.startswith("granitemoe"):  # 5.17 records nothing there
        return {name: 2 for name, part in model.named_modules() if type(part).__name__.endswith("TopKRouter")}
    if isinstance(recorder, type):
        recorder = OutputRecorder(recorder, index=1)
    if not isinstance(recorder, OutputRecorder):
        return {}
    return {
        name: recorder.index
        for name, part in model.named_modules()
        if isinstance(part, recorder.target_class) and name.endswith(recorder.layer_name or "")
    }
