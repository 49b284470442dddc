"""Gives each of a run's models the vision tower that it reads images through."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from padless.batch import Example
from padless.chat.images import ChatImages
from padless.config import ModelConfig
from padless.images.identity import image_keys
from padless.model.fsdp import ParallelModel
from padless.model.parameters import freeze
from padless.model.vision.features import ImageFeatures
from padless.model.vision.tower import VisionTower, load_tower
from padless.model.vision.training import TrainedTower, checkpoint_blocks
from padless.parallel.ranks import Ranks
from padless.run.job import Job
from padless.run.step import Step


class Towers:
    """A run's vision towers, each in an `ImageFeatures`.

    The policy, the reference and the critic share the starting model's tower, unless the policy trains its
    own. A tower loads with its model if the data has images, and otherwise when an environment shows one.
    """

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        dtype: torch.dtype,
        while_loading: Callable[[], AbstractContextManager[None]],
        say: Callable[[str], None],
    ) -> None:
        self._job, self._ranks, self._dtype, self._while_loading = job, ranks, dtype, while_loading
        self._all: list[ImageFeatures] = []  # the policy's first
        self._say, self._has_updated = say, False

    @cached_property
    def starting(self) -> ImageFeatures:
        """The starting model's frozen tower."""
        return self.frozen(self._job.cfg.model)

    def frozen(self, source: ModelConfig, images: ChatImages | None = None) -> ImageFeatures:
        """Return the frozen tower of the model at `source`. A teacher has its own processor, in `images`."""

        def load() -> VisionTower:
            return load_tower(source).place(self._ranks.device, self._dtype)

        self._all.append(features := ImageFeatures(images or self._job.chat.images, load, self._ranks))
        if self._job.loads_tower:
            with self._while_loading():
                _ = features.tower  # now, so that the microbatches are sized beside it
        return features

    def load_trainable(self) -> VisionTower:
        """Load a copy of the starting model's tower, with `model.freeze` still to be applied."""
        tower = load_tower(self._job.cfg.model).requires_grad_(True)
        if self._job.cfg.train.gradient_checkpointing:
            checkpoint_blocks(tower)
        return tower

    def trained(self, weights: ParallelModel[Any], tower: VisionTower | None = None) -> TrainedTower:
        """Return a tower with master weights that are placed as those of `weights` are."""
        tower = tower or self.load_trainable()
        freeze(tower, self._job.cfg.model.freeze)
        with self._while_loading():
            self._all.append(features := TrainedTower(self._job.chat.images, tower, weights))
        return features

    def begin_step(self, step: Step, is_last: bool) -> None:
        """Keep features from now on, and start to decode this step's images, followed by the next step's."""
        policy, *others = self._all
        if self._job.has_images:
            upcoming = [] if is_last else self._job.batch_examples(step.batches_drawn)
            policy.begin_step(self._share_of_images(step.examples), self._share_of_images(upcoming))
        else:
            policy.begin_step()
        for features in others:
            features.begin_step()

    def end_step(self, step: Step) -> dict[str, float]:
        """Drop the step's features. Return its metrics if the run has had images. All ranks must call it."""
        encoded = sum(features.num_encoded for features in self._all)
        for features in self._all:
            features.end_step()
        if not self._job.may_see_images:
            return {}
        self._warn_if_untrained(step)
        counts, are_loaded = zip(*self._ranks.gather((encoded, any(x.is_loaded for x in self._all))))
        metrics: dict[str, float] = {
            "padding/images": step.padding.images,
            "padding/encoded_images": sum(counts),
        }
        return metrics if any(are_loaded) else {}

    def _warn_if_untrained(self, step: Step) -> None:
        """Warn if the tower is to be trained, but neither the data nor the first update has an image."""
        if self._has_updated or not step.padding.real:
            return
        self._has_updated = True
        if self._job.trains_vision and not (self._job.has_images or step.padding.images):
            self._say(
                f"Step {step.number} had no images, so model.train_vision=true did not train the vision "
                "tower. It learns only in steps that have some."
            )

    def _share_of_images(self, examples: Iterable[Example]) -> list[int]:
        """Return the keys of the examples' images that this rank decodes ahead."""
        keys = (key for example in examples for seq in example.sequences for key in image_keys(seq.tokens))
        return self._ranks.share(list(dict.fromkeys(keys)))
