"""The `model` and `lora` groups, and a teacher's section."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from padless.config.fields import choice, number
from padless.errors import UserError


def _quantisation() -> Any:
    return field(default=None, metadata={"test": "nf4".__eq__, "wanted": "nf4 or null"})


@dataclass
class ModelConfig:
    name_or_path: str = "???"
    revision: str | None = None
    trust_remote_code: bool = False
    base: str | None = None  # for an adapter, in place of the base that it names
    base_revision: str | None = None
    quantize: str | None = _quantisation()
    add_tokens: list[str] = field(default_factory=list)
    save_precision: str = choice("auto", "fp32", "bf16")  # auto: the run's, but fp32 for a merged LoRA
    router_aux_loss_coef: float | None = number(0.0, at_least=0)  # null: the model's config's, but 0 in RL

    def check(self) -> None:
        for token in self.add_tokens:
            if not (isinstance(token, str) and token):
                raise UserError(f"model.add_tokens must be a list of quoted tokens, and it has {token!r}.")


@dataclass
class TeacherConfig:
    """A frozen model with the policy's tokenizer. A recipe's schema may have several."""

    name_or_path: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    base: str | None = None
    base_revision: str | None = None
    quantize: str | None = _quantisation()

    def check(self) -> None:
        if not self.name_or_path:
            raise UserError("Name the model to learn from with teacher.name_or_path.")

    @property
    def source(self) -> ModelConfig:
        return ModelConfig(**asdict(self))


@dataclass
class LoraConfig:
    rank: int = number(0, at_least=0)  # 0 trains all weights
    alpha: float = number(32.0, above=0)
    target_modules: Any = "all-linear"  # or a list of module names
    # Whether target_modules reaches a mixture's routed experts and routers. null: where peft does by itself
    experts: bool | None = True
    modules_to_save: list[str] = field(default_factory=list)
    tokens: Any = "auto"  # or a list of the tokens whose embedding and head rows are trained too

    def check(self) -> None:
        is_list = isinstance(self.tokens, list) and all(isinstance(token, str) for token in self.tokens)
        if self.tokens != "auto" and not is_list:
            raise UserError(f"lora.tokens must be auto or a list of quoted tokens, not {self.tokens!r}.")
        # A run that began before these keys existed has the second value of each.
        are_unset = self.experts in (True, None) and self.tokens in ("auto", [])
        if not self.rank and not (are_unset and replace(self, experts=True, tokens="auto") == LoraConfig()):
            raise UserError(
                "lora.alpha, lora.target_modules, lora.experts, lora.modules_to_save and lora.tokens need "
                "lora=default."
            )
