"""Trains the vision tower (`model.train_vision`).

The language model reads an image's features as a leaf, whose gradient adds up over an update's microbatches.
The tower then runs forward again and backward, once for each image. Its graph from the first time is not
kept, because that takes gigabytes for a few images.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from padless.batch import Tokens
from padless.chat.images import ChatImages
from padless.model.fsdp import ParallelModel
from padless.model.multimodal import TRAINED_TOWER
from padless.model.vision.features import ImageFeatures, assign_owners, image_slices
from padless.model.vision.tower import VisionTower


class TrainedTower(ImageFeatures):
    """The features of a tower whose parameters that require a gradient are trained along with `weights`.

    Every rank computes with a whole copy, so that one can encode an image alone. The fp32 masters are placed
    as those of `weights` are, so FSDP shards them and their optimizer state.

    Attributes:
        parameters: The trained parameters, by `TRAINED_TOWER` plus their names in the weight files.
        masters: Their fp32 values, by the same names.
    """

    def __init__(self, images: ChatImages, tower: VisionTower, weights: ParallelModel[Any]) -> None:
        super().__init__(images, lambda: tower, weights.ranks)
        self._weights = weights
        self._gradients: dict[int, Tensor] = {}  # of each image's features, in fp32
        self.masters = {name: weights.place(p.detach().float()) for name, p in _trained(tower).items()}
        self.parameters = _trained(self.tower.place(weights.ranks.device, weights.dtype))

    def __call__(self, image_ids: Tokens) -> Tensor:
        features = super().__call__(image_ids)
        if torch.is_grad_enabled():
            features.requires_grad_().register_hook(partial(self._add_gradient, image_ids))
        return features

    def backward(self) -> None:
        """Sum each image's gradient on one rank, and run the tower backward there. All ranks must call it."""
        weights, ranks = self._weights, self._weights.ranks
        owners = assign_owners(ranks.gather(list(self._gradients)))
        if not owners:
            return
        outgoing: list[dict[int, Tensor]] = [{} for _ in range(ranks.size)]
        for key in [key for key in self._gradients if owners[key] != ranks.rank]:
            outgoing[owners[key]][key] = self._gradients.pop(key)
        gradients, self._gradients = self._gradients, {}
        for received in ranks.exchange(outgoing):
            for key, part in received.items():
                gradients[key] = gradients[key].add_(part.to(gradients[key])) if key in gradients else part

        parameters = list(self.parameters.values())
        sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        with ranks.failing_together():
            for batch, features in self._run_tower(list(gradients)):
                gradient = torch.cat([gradients.pop(image.key).to(features) for image in batch])
                torch._foreach_add_(
                    sums, torch.autograd.grad(features, parameters, gradient, materialize_grads=True)
                )
        for master in reversed(self.masters.values()):
            master.grad = weights.place_gradient(sums.pop())

    @torch.no_grad()
    def refresh(self) -> None:
        """Make the tower compute with the current masters. All ranks must call it when they have changed."""
        for name, parameter in self.parameters.items():
            parameter.copy_(self._weights.unshard(self.masters[name]))
        self.clear()

    def stored_tensors(self) -> dict[str, Tensor]:
        """Return all of the tower's tensors, by their names in the model's weight files."""
        return {self.tower.stored_keys[name]: tensor for name, tensor in self.tower.state_dict().items()}

    def clear(self) -> None:
        super().clear()
        self._gradients = {}

    def _add_gradient(self, image_ids: Tokens, gradient: Tensor) -> None:
        slices = list(image_slices(image_ids))
        for (key, tokens), part in zip(slices, gradient.split([s.stop - s.start for _, s in slices])):
            if key not in self._gradients:
                self._gradients[key] = torch.zeros_like(self._features[key], dtype=torch.float32)
            self._gradients[key][tokens].add_(part.to(self._gradients[key].device))


def require_input_gradients(model: Any) -> None:
    """Make a language model's embeddings need a gradient in every microbatch, as they do in one with images.

    Otherwise FSDP's ranks would run backward through different frozen blocks, and a microbatch without images
    would give no gradient to the keys and values of a prefix that has some.
    """
    model.get_input_embeddings().register_forward_hook(_require_gradient)


def checkpoint_blocks(tower: VisionTower) -> None:
    """Make each of the tower's blocks recompute its activations in the backward pass."""
    for block in tower.modules():
        if isinstance(block, GradientCheckpointingLayer):  # its own switch works only with dropout on
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _require_gradient(_: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    if embeddings.requires_grad or not torch.is_grad_enabled():
        return embeddings
    return embeddings.requires_grad_().clone()  # a model may change it in place, which a leaf forbids


def _trained(tower: VisionTower) -> dict[str, nn.Parameter]:
    named = tower.named_parameters()
    return {TRAINED_TOWER + tower.stored_keys[name]: p for name, p in named if p.requires_grad}
