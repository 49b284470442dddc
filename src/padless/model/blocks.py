"""Things done to a model block by block, or parameter by parameter."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from padless.model.lora.nf4 import nf4_layers


def transformer_blocks(module: nn.Module) -> list[nn.Module]:
    """The transformer blocks: the classes that transformers itself never splits across devices.

    Sharding puts `FSDP` before a class's name.
    """
    names = {name for part in module.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    return [part for part in module.modules() if type(part).__name__.removeprefix("FSDP") in names]


def replace_parameters(module: nn.Module, new: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Tied parameters stay tied."""
    replacements = {
        old: nn.Parameter(new(name, old), old.requires_grad) for name, old in module.named_parameters()
    }
    for part in module.modules():
        for name, old in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(part, name, replacements[old])


def move_buffers(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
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


def move_quantized_layers(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for layer in nf4_layers(module).values():
        layer.nf4 = layer.nf4.to(device, dtype)


@contextmanager
def run_in_fp32(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Let the module run on `device` in true fp32: whole on a GPU with room, else a block at a time."""
    stored = {parameter: parameter.data for parameter in module.parameters()}
    packed = {layer: layer.nf4 for layer in nf4_layers(module).values()}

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

    move_buffers(module, device, torch.bfloat16)
    with ExitStack() as undo, torch.no_grad():
        undo.callback(put_back, [*stored, *packed])
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        needed = 4 * sum(parameter.numel() for parameter in stored) + sum(n.nbytes for n in packed.values())
        fits = device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 2
        outside = {*stored, *packed}
        in_blocks = {part for block in transformer_blocks(module) for part in block.modules()}
        # BERT's embedding is a block, and its head reads the same weight.
        shared = {p for part in module.modules() if part not in in_blocks for p in part.parameters(False)}
        for block in () if fits else transformer_blocks(module):
            inside = [*(set(block.parameters()) - shared), *nf4_layers(block).values()]
            outside -= set(inside)
            undo.enter_context(block.register_forward_pre_hook(partial(bring, inside)))
            undo.enter_context(block.register_forward_hook(partial(put_back, inside)))
        bring(list(outside))
        yield


def has_experts(model: nn.Module) -> bool:
    return any(type(part).__name__.endswith("Experts") for part in model.modules())
