"""Finds a model's transformer blocks, and moves or replaces its tensors in place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from padless.model.lora.nf4 import nf4_layers

GROUPED_MM_CAPABILITIES = 9, 10  # Hopper and data-centre Blackwell. On other GPUs it syncs with the host


def transformer_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the model's transformer blocks, which transformers lists by class in `_no_split_modules`.

    FSDP prefixes a sharded module's class name with `FSDP`, so that prefix is ignored.
    """
    names = {name for layer in module.modules() for name in getattr(layer, "_no_split_modules", None) or ()}
    return [layer for layer in module.modules() if type(layer).__name__.removeprefix("FSDP") in names]


def replace_parameters(module: nn.Module, new: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Replace each parameter's value with `new(name, parameter)`. Tied parameters stay tied."""
    replacements = {
        old: nn.Parameter(new(name, old), old.requires_grad) for name, old in module.named_parameters()
    }
    for submodule in module.modules():
        for name, old in list(submodule.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(submodule, name, replacements[old])


def move_buffers(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move the buffers to `device`, and cast those with less precision than `dtype` up to it.

    No buffer is cast down, since rotary frequencies need fp32.
    """
    for submodule in module.modules():
        for name, buffer in list(submodule.named_buffers(recurse=False)):
            wide = torch.promote_types(buffer.dtype, dtype) if buffer.is_floating_point() else buffer.dtype
            setattr(submodule, name, buffer.to(device, wide))


def cast_multiplied_buffers(model: Any, dtype: torch.dtype) -> None:
    """Cast to `dtype` the buffers that some model families multiply their activations by.

    transformers builds those buffers in the checkpoint's precision. From an fp32 checkpoint they would
    promote the activations of a bf16 run to fp32.
    """
    if model.config.model_type in ("falcon_h1", "minimax", "openai-gpt", "xglm"):
        for submodule in (module for path, module in model.named_modules() if ".lora_" not in path):
            for name, buffer in list(submodule.named_buffers(recurse=False)):
                if buffer.is_floating_point() and not name.endswith("inv_freq"):
                    setattr(submodule, name, buffer.to(dtype))


def move_quantized_layers(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move the NF4 weights, which `module.to` ignores, to `device`, and set their compute dtype."""
    for layer in nf4_layers(module).values():
        layer.nf4 = layer.nf4.to(device, dtype)


@contextmanager
def run_in_fp32(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Let the module run on `device` in fp32, without TF32 or gradients, and restore its weights on exit.

    On a GPU with enough free memory all weights are copied at once. Otherwise hooks copy each block's
    weights just before the block runs, and free them afterwards.
    """
    stored = {parameter: parameter.data for parameter in module.parameters()}
    packed = {layer: layer.nf4 for layer in nf4_layers(module).values()}

    def load(owners: list[Any], *_: Any) -> None:  # parameters and NF4 layers
        for owner in owners:
            if owner in packed:
                owner.nf4 = packed[owner].to(device, torch.float32)
            else:
                owner.data = stored[owner].to(device).float()

    def restore(owners: list[Any], *_: Any) -> None:
        for owner in owners:
            if owner in packed:
                owner.nf4 = packed[owner]
            else:
                owner.data = stored[owner]

    move_buffers(module, device, torch.bfloat16)
    with ExitStack() as undo, torch.no_grad():
        undo.callback(restore, [*stored, *packed])
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        needed = 4 * sum(parameter.numel() for parameter in stored) + sum(n.nbytes for n in packed.values())
        fits = device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 2
        resident = {*stored, *packed}
        if not fits:
            blocks = transformer_blocks(module)
            in_blocks = {layer for block in blocks for layer in block.modules()}
            # A weight that is also used outside the blocks stays loaded: BERT's head reads its embedding.
            shared = {p for layer in set(module.modules()) - in_blocks for p in layer.parameters(False)}
            for block in blocks:
                owners = [*(set(block.parameters()) - shared), *nf4_layers(block).values()]
                resident -= set(owners)
                undo.enter_context(block.register_forward_pre_hook(partial(load, owners)))
                undo.enter_context(block.register_forward_hook(partial(restore, owners)))
        load(list(resident))
        yield


def pin_experts_kernel(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Make a mixture of experts always use `grouped_mm`, on the GPUs that have a native kernel for it.

    For a few tokens, transformers would otherwise copy an expert's weights for each token. That saves kernel
    launches, which cost nothing in a CUDA graph.
    """
    is_native = (
        device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in GROUPED_MM_CAPABILITIES
    )
    if is_native and dtype == torch.bfloat16 and experts_kernel(model) == "auto":
        model.set_experts_implementation("grouped_mm")


def experts_kernel(model: Any) -> str | None:
    """Return transformers' `experts_implementation` for a mixture of experts, and None for a dense model."""
    return model.config.get_text_config()._experts_implementation if has_experts(model) else None


def has_experts(model: nn.Module) -> bool:
    """Return whether the model is a mixture of experts."""
    return any(type(submodule).__name__.endswith("Experts") for submodule in model.modules())
