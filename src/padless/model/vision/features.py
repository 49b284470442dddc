"""Runs the vision tower once for each distinct image of a step, whichever model or engine asks first."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from padless.batch import Tokens
from padless.chat.images import ChatImages
from padless.images.identity import split_image_ids
from padless.layout.inputs import upload
from padless.model.vision.tower import VisionTower


class ImageFeatures:
    """The tower's outputs for the images of the current step. `load_tower` is called for the first image."""

    def __init__(self, images: ChatImages, load_tower: Callable[[], VisionTower]) -> None:
        self.images, self._load_tower = images, load_tower
        self._tower: VisionTower | None = None
        self._features: dict[int, Tensor] = {}

    def __call__(self, image_ids: Tokens) -> Tensor:
        """Return the `[tokens, layers, hidden]` features of image tokens, given their negative ids."""
        keys, indices = split_image_ids(image_ids)
        distinct, which = np.unique(keys, return_inverse=True)
        features = [self._encode(key) for key in distinct.tolist()]
        starts = np.cumsum([0, *map(len, features)])
        return torch.cat(features).index_select(0, upload(starts[which] + indices, features[0].device))

    def clear(self) -> None:
        self._features.clear()

    @torch.no_grad()
    def _encode(self, key: int) -> Tensor:
        if key not in self._features:
            self._tower = self._tower or self._load_tower()
            self._features[key] = self._tower(self.images.processor.pixel_inputs(self.images.store.open(key)))
        return self._features[key]
