"""Schemas of the `model` and `lora` sections, and of a teacher's section."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from padless.config.fields import LocatedSection, Resume, choice, number, setting
from padless.errors import UserError


@dataclass
class ModelConfig(LocatedSection):
    """The model to train, and how to load and save it."""

    USUAL_LOCATION = "model"

    name_or_path: str = setting(
        "???",
        resume=Resume.SAME_FILES,
        help="The model to start from: a Hub name, or a folder with a model or a peft adapter.",
    )
    revision: str | None = setting(
        None, resume=Resume.SAME_FILES, help="The model's branch, tag or commit on the Hub."
    )
    trust_remote_code: bool = setting(False, help="Allow the model's repository to run its own code.")
    base: str | None = setting(
        None,
        resume=Resume.SAME_FILES,
        help="If `model.name_or_path` is an adapter, the base model to use instead of the one that it names.",
    )
    base_revision: str | None = setting(
        None, resume=Resume.SAME_FILES, help="The branch, tag or commit of an adapter's base model."
    )
    quantize: str | None = choice(
        None, "nf4", help="`nf4` holds the frozen weights in 4 bits (QLoRA). Training then needs LoRA."
    )
    add_tokens: list[str] = setting([], help="Tokens to add to the tokenizer and the embeddings.")
    freeze: list[str] = setting(
        [],
        help="Globs of the names of parameters that are not trained, as in "
        "`'model.freeze=[*.embed_tokens.*,*.layers.0.*]'`.",
    )
    train_vision: bool = setting(
        False,
        help="Train a vision-language model's vision tower and projector too, in full even under LoRA. By "
        "default they are frozen.",
    )
    save_precision: str = choice(
        "auto",
        "fp32",
        "bf16",
        resume=Resume.FREE,
        help="The dtype of the exported model. `auto` is the precision that the run computed in, but fp32 "
        "for a merged LoRA adapter.",
    )
    router_aux_loss_coef: float | None = number(
        0.0,
        at_least=0,
        resume=Resume.BRANCH,
        help="The weight of the load-balancing loss of a mixture-of-experts model. null takes the value in "
        "the model's config, but 0 in RL.",
    )

    def check(self) -> None:
        for token in self.add_tokens:
            if not (isinstance(token, str) and token):
                raise UserError(f"model.add_tokens must be a list of quoted tokens, and it has {token!r}.")
        if not all(isinstance(glob, str) for glob in self.freeze):
            raise UserError(f"model.freeze must be a list of globs, not {self.freeze!r}.")


@dataclass
class TeacherConfig:
    """A frozen teacher model to distil from. It shares the policy's tokenizer. A recipe may have several."""

    name_or_path: str | None = setting(
        None,
        resume=Resume.SAME_FILES,
        help="The teacher: a Hub name, or a folder with a model or an adapter. It must have the student's "
        "tokenizer.",
    )
    revision: str | None = setting(
        None, resume=Resume.SAME_FILES, help="The teacher's branch, tag or commit on the Hub."
    )
    trust_remote_code: bool = setting(False, help="Allow the teacher's repository to run its own code.")
    base: str | None = setting(
        None,
        resume=Resume.SAME_FILES,
        help="If the teacher is an adapter, the base model to use instead of the one that it names.",
    )
    base_revision: str | None = setting(
        None,
        resume=Resume.SAME_FILES,
        help="If the teacher is an adapter, the branch, tag or commit of its base model.",
    )
    quantize: str | None = choice(None, "nf4", help="`nf4` holds the teacher's weights in 4 bits.")

    def check(self) -> None:
        if not self.name_or_path:
            raise UserError("Name the model to learn from with teacher.name_or_path.")

    @property
    def source(self) -> ModelConfig:
        """The teacher's settings as a `ModelConfig`, which is what the functions that load a model take."""
        return ModelConfig(**asdict(self))


@dataclass
class LoraConfig:
    """The LoRA adapters that are trained instead of the model's weights."""

    rank: int = number(0, at_least=0, help="The adapters' rank. 0 trains all weights, without LoRA.")
    alpha: float = number(32.0, above=0, help="The adapters' output is scaled by alpha / rank.")
    use_rslora: bool = setting(
        False, help="rsLoRA: scale the adapters' output by alpha / sqrt(rank) instead."
    )
    use_dora: bool = setting(
        False, help="DoRA: also train the length of each row of an adapted weight, apart from its direction."
    )
    target_modules: Any = setting(
        "all-linear", help="The modules that get adapters: `all-linear`, or a list such as `[q_proj,v_proj]`."
    )
    experts: bool | None = setting(
        True,
        help="Whether a mixture-of-experts model's routed experts and routers get adapters. null leaves "
        "that to peft, which adapts them in some model families.",
    )
    modules_to_save: list[str] = setting([], help="Modules that are trained in full beside the adapters.")
    tokens: Any = setting(
        "auto",
        help="A list of tokens whose rows of the embedding and the LM head are trained too. `auto` picks the "
        "chat template's tokens if they look untrained, as in a base model. `[]` trains none.",
    )

    def check(self) -> None:
        is_list = isinstance(self.tokens, list) and all(isinstance(token, str) for token in self.tokens)
        if self.tokens != "auto" and not is_list:
            raise UserError(f"lora.tokens must be auto or a list of quoted tokens, not {self.tokens!r}.")
        # experts=None and tokens=[] also count as unset: runs resumed from old checkpoints have those values.
        are_unset = self.experts in (True, None) and self.tokens in ("auto", [])
        if not self.rank and not (are_unset and replace(self, experts=True, tokens="auto") == LoraConfig()):
            raise UserError("The keys under `lora` need lora=default.")
