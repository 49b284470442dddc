"""Things done to a model block by block, or parameter by parameter."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from padless.model.expert_adapters import leave_recomputing_to
from padless.model.nf4 import quantised_layers

TOWERS = r"(.*\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\..*"


def blocks(module: nn.Module) -> list[nn.Module]:
    """The transformer blocks: the classes that transformers itself never splits across devices.

    Sharding puts `FSDP` before a class's name.
    """
    names = {name for part in module.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    return [part for part in module.modules() if type(part).__name__.removeprefix("FSDP") in names]


def is_in_a_tower(name: str) -> bool:
    """Of a multimodal model that loads whole, as Gemma's do. Text never reaches it."""
    return bool(re.fullmatch(TOWERS, name))


def replace_parameters(module: nn.Module, new: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Tied parameters stay tied."""
    replacements = {
        old: nn.Parameter(new(name, old), old.requires_grad) for name, old in module.named_parameters()
    }
    for part in module.modules():
        for name, old in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(part, name, replacements[old])


def place_buffers(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Buffers never lose precision: rotary frequencies must stay in fp32."""
    for part in module.modules():
        for name, buffer in list(part.named_buffers(recurse=False)):
            wide = torch.promote_types(buffer.dtype, dtype) if buffer.is_floating_point() else buffer.dtype
            setattr(part, name, buffer.to(device, wide))


def cast_multiplied_buffers(model: Any, dtype: torch.dtype) -> None:
    """Some families multiply activations by a buffer, which transformers builds in the model's precision.

    One that came in fp32, from an fp32 checkpoint, would widen the activations of a run in bf16.
    """
    if model.config.model_type in ("falcon_h1", "minimax", "openai-gpt", "xglm"):
        for part in model.modules():
            for name, buffer in list(part.named_buffers(recurse=False)):
                if buffer.is_floating_point() and not name.endswith("inv_freq"):
                    setattr(part, name, buffer.to(dtype))


def place_quantised(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for layer in quantised_layers(module).values():
        layer.nf4 = layer.nf4.to(device, dtype)


def checkpoint_blocks(module: nn.Module) -> None:
    """Gradient checkpointing. Transformers' own works only in training mode, which turns dropout on."""
    for block in blocks(module):
        vars(block)["padless_checkpointed"] = True
        leave_recomputing_to(block)


@contextmanager
def streamed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Let the module run on `device` in true fp32: whole on a GPU with room, else a block at a time."""
    stored = {parameter: parameter.data for parameter in module.parameters()}
    packed = {layer: layer.nf4 for layer in quantised_layers(module).values()}

    def bring(held: list[Any], *_: Any) -> None:
        for each in held:
            if each in packed:
                each.nf4 = packed[each].to(device, torch.float32)
            else:
                each.data = stored[each].to(device).float()

    def put_back(held: list[Any], *_: Any) -> None:
        for each in held:
            if each in packed:
                each.nf4 = packed[each]
            else:
                each.data = stored[each]

    place_buffers(module, device, torch.bfloat16)
    with ExitStack() as undo, torch.no_grad():
        undo.callback(put_back, [*stored, *packed])
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        needed = 4 * sum(parameter.numel() for parameter in stored) + sum(n.nbytes for n in packed.values())
        fits = device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 2
        outside = {*stored, *packed}
        in_blocks = {part for block in blocks(module) for part in block.modules()}
        # BERT's embedding is a block, and its head reads the same weight.
        shared = {p for part in module.modules() if part not in in_blocks for p in part.parameters(False)}
        for block in () if fits else blocks(module):
            inside = [*(set(block.parameters()) - shared), *quantised_layers(block).values()]
            outside -= set(inside)
            undo.enter_context(block.register_forward_pre_hook(partial(bring, inside)))
            undo.enter_context(block.register_forward_hook(partial(put_back, inside)))
        bring(list(outside))
        yield
