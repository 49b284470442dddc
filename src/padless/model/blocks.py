"""Things done to a model block by block, or parameter by parameter."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

TOWERS = r"(.*\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\..*"


def blocks(module: nn.Module) -> list[nn.Module]:
    """The transformer blocks: the classes that transformers itself never splits across devices."""
    names = {name for part in module.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    return [part for part in module.modules() if type(part).__name__ in names]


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


def checkpoint_blocks(module: nn.Module) -> None:
    """Gradient checkpointing. Transformers' own works only in training mode, which turns dropout on."""
    for block in blocks(module):
        block.forward = partial(_checkpointed, block.forward)


def compile_blocks(module: nn.Module) -> None:
    """Compile each block's norms and MLP. Attention stays eager: its segments differ in every microbatch."""
    for block in blocks(module):
        for name, part in block.named_children():
            if name in ("mlp", "feed_forward") or "Norm" in type(part).__name__:
                part.forward = partial(
                    _compiled_for_training, part.forward, torch.compile(part.forward, dynamic=True)
                )


def _compiled_for_training(
    eager: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # Scoring and decoding would each compile their own variants, and repay none of them.
    return (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def streamed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Let the module run on `device` in true fp32: whole on a GPU with room, else a block at a time."""
    stored = {parameter: parameter.data for parameter in module.parameters()}

    def bring(parameters: list[nn.Parameter], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].to(device).float()

    def put_back(parameters: list[nn.Parameter], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    place_buffers(module, device, torch.bfloat16)
    with ExitStack() as undo, torch.no_grad():
        undo.callback(put_back, list(stored))
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        needed = 4 * sum(parameter.numel() for parameter in stored)
        fits = device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 2
        outside = set(stored)
        for block in () if fits else blocks(module):
            inside = list(block.parameters())
            outside -= set(inside)
            undo.enter_context(block.register_forward_pre_hook(partial(bring, inside)))
            undo.enter_context(block.register_forward_hook(partial(put_back, inside)))
        bring(list(outside))
        yield
