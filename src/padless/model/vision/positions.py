"""Multimodal RoPE, as in Qwen3-VL and Qwen3.5: a token's position has a time, a row and a column."""

from typing import Any

import numpy as np

from padless.batch import Tokens
from padless.chat.images import ChatImages
from padless.images.identity import image_runs, split_image_ids
from padless.layout.microbatch import Positions


def has_three_axis_positions(config: Any) -> bool:
    """Return whether the model gives an image's tokens the positions of their rows and columns."""
    return config.model_type.startswith(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"))


def three_axis_positions(images: ChatImages, tokens: Tokens) -> Positions:
    """Return the `[3, tokens]` positions of a whole sequence, or of a prefix that cuts no image.

    A text token has one number on all axes. An image takes as many positions as its longer side has tokens,
    so text after it has a smaller position than its index.
    """
    positions = np.tile(np.arange(len(tokens)), (3, 1))
    for run in image_runs(tokens):
        keys, indices = split_image_ids(tokens[run.start : run.stop])
        columns = images.shape(int(keys[0])).grid[2] // images.processor.processor.image_processor.merge_size
        in_image = np.stack([np.zeros_like(indices), *np.divmod(indices, columns)])
        positions[:, run.start : run.stop] = positions[0, run.start] + in_image
        positions[:, run.stop :] -= len(run) - (in_image.max() + 1)
    return positions
