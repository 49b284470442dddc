"""Multimodal RoPE, as in Qwen3-VL and Qwen3.5: a token's position has a time, a row and a column."""

from typing import Any

import numpy as np

from padless.batch import Tokens
from padless.chat.images import ChatImages
from padless.images.identity import image_runs, split_image_ids
from padless.layout.microbatch import Positions

# These need not name `mrope_section` in their configs, because transformers has a default for it.
THREE_AXIS_FAMILIES = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "glm46v"


def has_three_axis_positions(config: Any) -> bool:
    """Return whether the model gives an image's tokens the positions of their rows and columns."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return "mrope_section" in rope or config.model_type.startswith(THREE_AXIS_FAMILIES)


def three_axis_positions(images: ChatImages, tokens: Tokens) -> Positions:
    """Return the `[3, tokens]` positions of a sequence, or of its leading tokens.

    A text token has one number on all axes. An image takes as many positions as its longer side has tokens,
    so text after it has a smaller position than its index.
    """
    merge_size = images.processor.processor.image_processor.merge_size
    positions, advances = np.zeros((3, len(tokens)), np.int64), (tokens >= 0).astype(np.int64)
    for run in image_runs(tokens):
        keys, indices = split_image_ids(tokens[run.start : run.stop])
        _, rows, columns = (size // merge_size for size in images.shape(int(keys[0])).grid)
        positions[1:, run.start : run.stop] = np.divmod(indices, columns)
        advances[run.stop - 1] = max(rows, columns)
    return positions + (advances.cumsum() - advances)
