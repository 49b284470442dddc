"""Finds the size to which a model's processor scales an image, by arithmetic and without any pixels.

Images with the same scaled size take the same tokens, so the processor has to run on only one of them.
transformers' own `get_number_of_image_patches` cannot replace this: it gives no grid of patches, and for
Idefics3 it rounds differently from the processor.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np


def scaled_size(processor: Any, width: int, height: int) -> Hashable:
    """Return a value that is equal for two image sizes only if the processor treats them alike."""
    name = type(processor.image_processor).__name__.removesuffix("Pil").removesuffix("ImageProcessor")
    if name in _FAMILIES and processor.image_processor.do_resize:
        family, scale = _FAMILIES[name]
        with suppress(Exception):  # the processor itself then says what is wrong with the size, if anything
            module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
            return family, scale(module, processor, width, height)
    return width, height


def _count_tiles(module: Any, processor: Any, width: int, height: int) -> Hashable:
    settings = processor.image_processor
    if not settings.do_image_splitting:
        return None
    height, width = module.get_resize_output_image_size(_blank(width, height), settings.size["longest_edge"])
    tile, aspect_ratio = settings.max_image_size["longest_edge"], width / height
    if width >= height:  # as `resize_for_vision_encoder` rounds
        columns = math.ceil(width / tile)
        return math.ceil(int(columns * tile / aspect_ratio) / tile), columns
    rows = math.ceil(height / tile)
    return rows, math.ceil(int(rows * tile * aspect_ratio) / tile)


def _scale_qwen(module: Any, processor: Any, width: int, height: int) -> Hashable:
    settings = processor.image_processor
    factor, size = settings.patch_size * settings.merge_size, settings.size
    return module.smart_resize(height, width, factor, size["shortest_edge"], size["longest_edge"])


def _scale_gemma3(module: Any, processor: Any, width: int, height: int) -> Hashable:
    return (height, width) if processor.image_processor.do_pan_and_scan else None


def _scale_gemma4(module: Any, processor: Any, width: int, height: int) -> Hashable:
    settings = processor.image_processor
    pooling = settings.pooling_kernel_size
    max_patches = settings.max_soft_tokens * pooling**2
    return module.get_aspect_ratio_preserving_size(height, width, settings.patch_size, max_patches, pooling)


def _scale_pixtral(module: Any, processor: Any, width: int, height: int) -> Hashable:
    edge, patch = (
        processor.image_processor.size["longest_edge"],
        processor.patch_size * processor.spatial_merge_size,
    )
    return module.get_resize_output_image_size(_blank(width, height), edge, patch, "channels_first")


def _blank(width: int, height: int) -> Any:
    """Return a `[3, height, width]` array that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


# By the start of the image processor's class name: its package in transformers, and how it scales an image.
_FAMILIES: dict[str, tuple[str, Callable[[Any, Any, int, int], Hashable]]] = {
    "Idefics3": ("idefics3", _count_tiles),
    "SmolVLM": ("smolvlm", _count_tiles),
    "Qwen2VL": ("qwen2_vl", _scale_qwen),
    "Gemma3": ("gemma3", _scale_gemma3),
    "Gemma4": ("gemma4", _scale_gemma4),
    "Pixtral": ("pixtral", _scale_pixtral),
}
