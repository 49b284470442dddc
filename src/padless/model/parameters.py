"""Selects a model's parameters: by the globs of `model.freeze` and `optimizer.lr_scales`, or by role."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from padless.config import RunConfig
from padless.errors import UserError
from padless.model.blocks import transformer_blocks
from padless.model.heads import Critic, Scorer
from padless.model.multimodal import is_in_tower

# A reward model's and a critic's heads are always trained, since the starting model may have none to export.
HEADS = ("score.weight", "value_weight", "value_bias")
Modules = nn.Module | list[nn.Module]  # a transformers model or a `Scorer` around one, and any vision tower


def match_trainable(module: Modules, glob: str, with_heads: bool = True) -> set[nn.Parameter]:
    """Return the trainable parameters whose name in the transformers model matches `glob`.

    A tied parameter matches by any of its names.
    """
    named = _trainable_names(module, with_heads)
    return {parameter for name, parameter in named.items() if fnmatchcase(name, glob)}


def freeze(module: Modules, globs: Iterable[str]) -> None:
    """Stop training the parameters that match any of the globs. Call it before the model is sharded."""
    for glob in globs:
        for parameter in match_trainable(module, glob, with_heads=False):
            parameter.requires_grad_(False)


def freeze_and_check(module: Modules, cfg: RunConfig) -> None:
    """Apply `model.freeze`, and raise if one of its globs or of `optimizer.lr_scales` has no effect."""
    require_matches(module, "model.freeze", cfg.model.freeze, with_heads=False)
    freeze(module, cfg.model.freeze)
    if not _trainable_names(module):
        raise UserError("model.freeze matches every trainable parameter, so there is nothing to train.")
    if isinstance(module, list) and not all(map(_trainable_names, module[1:])):
        raise UserError("model.freeze matches the whole vision tower. Leave out model.train_vision.")
    require_matches(module, "optimizer.lr_scales", cfg.optimizer.lr_scales)


def require_matches(module: Modules, key: str, globs: Iterable[str], with_heads: bool = True) -> None:
    """Raise if a glob of the config key `key` matches no trainable parameter."""
    for glob in globs:
        if not match_trainable(module, glob, with_heads):
            names = list(_trainable_names(module, with_heads))
            examples = ", ".join(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
            raise UserError(
                f"{key}: {glob!r} matches none of the parameters that it can apply to. A glob must match a "
                f"whole name, such as {examples}."
            )


def frozen_adapters(module: nn.Module) -> dict[str, Tensor]:
    """Return the LoRA matrices that `model.freeze` has frozen. The starting model's files lack them.

    A frozen DoRA magnitude is left out, since the starting model gives it again without a rounding to bf16.
    """
    frozen = ((name, p.detach()) for name, p in module.named_parameters() if not p.requires_grad)
    return {name: matrix for name, matrix in frozen if ".lora_" in name and matrix.ndim > 1}


def hidden_matrices(module: nn.Module) -> set[nn.Parameter]:
    """Return the weights of the linear maps inside the transformer blocks, including stacked experts.

    Embeddings, convolutions and the experts' stacked biases are left out, although they are not vectors.
    """
    in_blocks = {layer for block in transformer_blocks(module) for layer in block.modules()}
    matrices = set()
    for path, layer in module.named_modules():
        if layer not in in_blocks or isinstance(layer, nn.Embedding) or is_in_tower(f"{path}."):
            continue
        for name, parameter in layer.named_parameters(recurse=False):
            is_linear = parameter.ndim == 2 and name == "weight"
            is_stacked = parameter.ndim == 3 and "Experts" in type(layer).__name__
            if (is_linear or is_stacked) and min(parameter.shape[-2:]) > 1:
                matrices.add(parameter)
    return matrices


def _trainable_names(module: Modules, with_heads: bool = True) -> dict[str, nn.Parameter]:
    """Return the trainable parameters by their names in the transformers model."""
    if isinstance(module, list):
        return {name: p for part in module for name, p in _trainable_names(part, with_heads).items()}
    model: Any = module.model if isinstance(module, Scorer) else module
    prefix = model.base_model_prefix if isinstance(module, Critic) else ""  # it wraps the bare backbone
    named = [*model.named_parameters(prefix, remove_duplicate=False), *module.named_parameters(recurse=False)]
    return {name: p for name, p in named if p.requires_grad and (with_heads or name not in HEADS)}
