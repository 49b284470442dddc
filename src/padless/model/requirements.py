"""What the model's family, `model.quantize` and `model.add_tokens` rule out, before any weights load."""

from typing import Any

from padless.chat.tokenizer import find_new_tokens
from padless.config import RunConfig
from padless.errors import UserError
from padless.model.limits import why_not_in_4_bits, why_not_trainable
from padless.model.quantising import stored_nf4
from padless.model.source import tokenizer_source


def check_model_changes(cfg: RunConfig, model_config: Any) -> None:
    name, comes_quantised = cfg.model.name_or_path, stored_nf4(model_config)
    if reason := why_not_trainable(model_config):
        raise UserError(f"padless cannot train {name}, a {model_config.model_type} model: {reason}.")
    if (comes_quantised or cfg.model.quantize) and not (cfg.lora.rank or cfg.eval_only):
        cause = f"{name} has its" if comes_quantised else "model.quantize=nf4 holds the"
        raise UserError(
            f"{cause} weights in 4 bits, where they cannot be trained. Add lora=default, which trains "
            "adapters on top of them."
        )
    # A run from before `lora.experts` existed has it as null, and must still resume.
    makes_nf4_base = cfg.model.quantize and not cfg.eval_only and cfg.lora.experts is not None
    if makes_nf4_base and (reason := why_not_in_4_bits(model_config)):
        raise UserError(
            f"peft could not open an adapter on {name} in 4 bits, since {reason}. Leave model.quantize out."
        )
    if not cfg.engine.is_remote:
        return
    if comes_quantised:
        raise UserError(
            f"{name} has its weights in 4 bits, and a vLLM server on them cannot take the run's. "
            "Use engine=local, or an unquantised model with model.quantize=nf4."
        )
    if cfg.model.add_tokens and (new := find_new_tokens(tokenizer_source(cfg.model))):
        raise UserError(
            f"A vLLM server on {name} cannot learn the token {new[0]!r}. Use engine=local, or add the tokens "
            "with sft.py first and go on from its model/."
        )
