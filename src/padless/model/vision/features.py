"""Runs the vision tower once for each distinct image of a step, whichever model, engine or rank asks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batch import Tokens
from padless.chat.images import ChatImages
from padless.errors import UserError
from padless.images.identity import split_image_ids
from padless.images.prefetch import Prefetcher
from padless.model.vision.tower import VisionTower
from padless.parallel.ranks import Ranks

GPU_BYTES = 2**29  # of features on a GPU. The rest wait in the host's memory
EVALUATION_BYTES = 2**27  # of features that are kept outside a step, besides those of the current batch
GPU_BATCH_VALUES = 2**23  # the most pixel values in one call of the tower. A CPU gains nothing from batches
BATCH_TOLERANCE = 0.1  # the relative error of batched features. Mixed-up images give about 1


class _Pixels(NamedTuple):
    """One image, ready for the tower."""

    key: int
    inputs: dict[str, Tensor]
    num_tokens: int


class ImageFeatures:
    """One tower's outputs for the images of the current step. `load_tower` is called for the first image.

    Outside a step, as in an evaluation of any size, only the latest images' features are kept.

    Attributes:
        num_encoded: The images that this rank has put through the tower since the step began.
    """

    def __init__(
        self, images: ChatImages, load_tower: Callable[[], VisionTower], ranks: Ranks | None = None
    ) -> None:
        self.images, self._load_tower, self._ranks = images, load_tower, ranks
        self.num_encoded, self._is_in_step = 0, False
        self._features: dict[int, Tensor] = {}  # `[tokens, layers, hidden]` by key, least recently used first
        self._in_batch: set[int] = set()  # the keys of the latest `fetch`
        self._next_step: Sequence[int] = ()
        self._has_checked_batch = False
        self._pixels = Prefetcher(self._preprocess)

    @cached_property
    def tower(self) -> VisionTower:
        return self._load_tower()

    @property
    def is_loaded(self) -> bool:
        return "tower" in vars(self)

    def __call__(self, image_ids: Tokens) -> Tensor:
        """Return the `[tokens, layers, hidden]` features of image tokens, given their negative ids.

        One rank may call it alone. It encodes the images that this rank lacks.
        """
        pieces = []
        for key, tokens in image_slices(image_ids):
            if key not in self._features:
                self._encode([key])
            self._features[key] = features = self._features.pop(key)
            pieces.append(features[tokens].to(self._device, non_blocking=True))
        return torch.cat(pieces)

    def fetch(self, keys: Iterable[int]) -> None:
        """Get the features of the images that this rank is about to use. All ranks must call it.

        An image that some rank has encoded is sent from there, and the others are divided among the ranks.
        """
        keys = list(dict.fromkeys(keys))
        self._in_batch, ranks = set(keys), self._ranks
        missing = [key for key in keys if key not in self._features]
        if not ranks or ranks.size == 1:
            return self._encode(missing)
        wanted, held, decoded = zip(*ranks.gather((missing, set(self._features), set(self._pixels.started))))
        if not any(wanted):
            return None
        owners = assign_owners(wanted, held, decoded)
        own = [key for key, owner in owners.items() if owner == ranks.rank]
        self._in_batch.update(own)
        with ranks.failing_together():  # an image's file may have changed
            self._encode([key for key in own if key not in self._features])
        outgoing = [
            {key: self._features[key] for key in keys if owners[key] == ranks.rank} for keys in wanted
        ]
        outgoing[ranks.rank] = {}
        for received in ranks.exchange(outgoing):
            for key, features in received.items():
                self._keep(key, features)
        return None

    def prepare_generation(self, keys: Iterable[int]) -> None:
        """Get ready for prompts with these images. All ranks must call it.

        An evaluation may have more images than fit in memory, so there they are encoded as they are reached.
        """
        if self._is_in_step:
            self.fetch(keys)
        else:
            self._in_batch = set()
            self._expect(key for key in keys if key not in self._features)

    def backward(self) -> None:
        """Pass the features' gradients on to the tower, if it is trained. All ranks must call it."""

    def begin_step(self, keys: Sequence[int] = (), next_keys: Sequence[int] = ()) -> None:
        """Keep all features until `end_step`, and decode ahead these images of this step and the next."""
        self.clear()
        self.num_encoded, self._is_in_step, self._next_step = 0, True, next_keys
        self._expect(keys)

    def end_step(self) -> None:
        self.clear()
        self._is_in_step = False

    def clear(self) -> None:
        """Drop all features."""
        self._features, self._in_batch = {}, set()

    @cached_property
    def _device(self) -> torch.device:
        return self._ranks.device if self._ranks else next(self.tower.parameters()).device

    def _expect(self, keys: Iterable[int]) -> None:
        self._pixels.expect(chain(keys, self._next_step))

    def _preprocess(self, key: int) -> _Pixels:
        # Rows from the token cache get here without passing the tokenizer, which would refuse them too.
        inputs = self.images.require_support().pixel_inputs(self.images.store.open(key))
        return _Pixels(key, inputs, self.images.shape(key).num_tokens)

    @torch.no_grad()
    def _encode(self, keys: list[int]) -> None:
        for batch, features in self._run_tower(keys):
            for image, own in zip(batch, features.split([image.num_tokens for image in batch])):
                self._keep(image.key, own.clone() if len(batch) > 1 else own)

    def _run_tower(self, keys: list[int]) -> Iterator[tuple[list[_Pixels], Tensor]]:
        """Put images through the tower, and yield each call's images with their concatenated features."""
        if len(keys) > 1:  # an engine asks for one at a time, among others that are expected
            self._expect(keys)
        for batch in self._batches(map(self._pixels, keys)):
            features = self._forward(batch)
            if len(features) != (num_tokens := sum(image.num_tokens for image in batch)):
                raise UserError(
                    f"The vision tower gives {len(features):,} vectors for images of {num_tokens:,} tokens, "
                    "so the image processor's settings do not suit the model. Check data.image_kwargs."
                )
            self.num_encoded += len(batch)
            yield batch, features

    def _forward(self, batch: list[_Pixels]) -> Tensor:
        """Run the tower on a batch. The first real batch is checked against its last image run alone."""
        if len(batch) == 1 or not self.tower.can_batch:
            return torch.cat([self.tower(image.inputs) for image in batch])
        names = self.tower.select_inputs(batch[0].inputs)
        features = self.tower({name: torch.cat([x.inputs[name] for x in batch]) for name in names})
        if not self._has_checked_batch:
            with torch.no_grad():
                alone = self.tower(batch[-1].inputs).float()
                error = (features[-len(alone) :] - alone).norm() / alone.norm()
            self._has_checked_batch, self.tower.can_batch = True, bool(error <= BATCH_TOLERANCE)
        return features if self.tower.can_batch else self._forward(batch)

    def _batches(self, images: Iterable[_Pixels]) -> Iterator[list[_Pixels]]:
        """Group consecutive images whose tensors have the same shapes, so that none needs padding."""
        batch, shapes = list[_Pixels](), dict[str, torch.Size]()
        for image in images:
            own = {name: value.shape for name, value in self.tower.select_inputs(image.inputs).items()}
            if batch and own != shapes:
                yield batch
                batch = []
            batch, shapes = [*batch, image], own
            limit = GPU_BATCH_VALUES if self.tower.can_batch and self._device.type == "cuda" else 0
            if (len(batch) + 1) * own["pixel_values"].numel() > limit:
                yield batch
                batch = []
        if batch:
            yield batch

    def _keep(self, key: int, features: Tensor) -> None:
        if not self._is_in_step:
            spare = [key for key in self._features if key not in self._in_batch]
            sizes = np.cumsum([self._features[key].nbytes for key in reversed(spare)])
            for old in spare[: np.count_nonzero(sizes > EVALUATION_BYTES)]:
                del self._features[old]
        if self._device.type == "cuda":
            on_gpu = sum(kept.nbytes for kept in self._features.values() if not kept.is_cpu)
            features = features.to(self._device if on_gpu + features.nbytes <= GPU_BYTES else "cpu")
        self._features[key] = features


def image_slices(image_ids: Tokens) -> Iterator[tuple[int, slice]]:
    """Yield each run of consecutive tokens of one image, as the image's key and a slice of its tokens."""
    keys, indices = split_image_ids(image_ids)
    cuts = (np.flatnonzero(np.diff(image_ids) != -1) + 1).tolist()
    for start, stop in pairwise([0, *cuts, len(image_ids)]):
        yield int(keys[start]), slice(int(indices[start]), int(indices[stop - 1]) + 1)


def assign_owners(
    wanted: Sequence[Iterable[int]], held: Sequence[set[int]] = (), decoded: Sequence[set[int]] = ()
) -> dict[int, int]:
    """Return the rank that provides each image that some rank wants. The arguments have one entry per rank.

    That is a rank that holds the image's features. The other images are divided equally, and each goes if
    possible to a rank that has decoded it already, or else to one that wants it.
    """
    takers: dict[int, list[int]] = {}
    for rank, keys in enumerate(wanted):
        for key in keys:
            takers.setdefault(key, []).append(rank)
    owners = {key: rank for rank, keys in enumerate(held) for key in takers.keys() & keys}
    new, loads = [key for key in takers if key not in owners], [0] * len(wanted)
    share = -(-len(new) // len(wanted))
    for candidates in (
        lambda key: [rank for rank, keys in enumerate(decoded) if key in keys],
        takers.__getitem__,
        lambda _: range(len(wanted)),
    ):
        for key in new:
            if key not in owners and (free := [rank for rank in candidates(key) if loads[rank] < share]):
                owners[key] = rank = min(free, key=loads.__getitem__)
                loads[rank] += 1
    return {key: owners[key] for key in takers}
