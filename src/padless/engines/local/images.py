"""Shows the model the images in a request's prompt: their features, and the positions that they take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from padless.batch import Tokens
from padless.engines.interface import Request
from padless.layout.inputs import Layout, upload
from padless.layout.microbatch import Positions
from padless.model.heads import Policy
from padless.model.vision.embeddings import ImageEmbeddings


class TokenSpan(NamedTuple):
    """Consecutive tokens of a request's prompt and completion."""

    request: Request
    start: int
    stop: int


class PromptImages:
    """What a decoder needs for prompts with images.

    `features` maps the ids of image tokens to the vision tower's outputs. `layout` is training's, so that
    generation gives an image the same positions and attention.
    """

    def __init__(self, features: Callable[[Tokens], Tensor], layout: Layout) -> None:
        self.features, self.layout = features, layout
        self._prompt_positions = WeakKeyDictionary[Request, Positions]()

    def position_offset(self, request: Request) -> int:
        """Return what to add to a completion token's index to get its rotary position.

        That is 0 unless the model has three-axis positions, where an image takes fewer positions than tokens.
        """
        if not (self.layout.three_axis_positions and request.has_images):
            return 0
        return int(self._three_axes(request)[0, -1]) - len(request.prompt)

    def add_to_pass(
        self, policy: Policy, kwargs: dict[str, Any], spans: Sequence[TokenSpan]
    ) -> dict[str, Any]:
        """Return the arguments of a forward pass over the packed tokens of `spans`, with their images."""
        device = kwargs["input_ids"].device
        if self.layout.three_axis_positions:
            positions = np.concatenate([self._positions(span) for span in spans], axis=1)
            kwargs = kwargs | {"position_ids": upload(positions[:, None], device)}
        ids = np.concatenate([_prompt_ids(span) for span in spans])
        if not len(at := np.flatnonzero(ids < 0)):
            return kwargs
        return policy.with_images(kwargs, ImageEmbeddings(upload(at, device), self.features(ids[at])))

    def _positions(self, span: TokenSpan) -> Positions:
        """Return `[4, tokens]`: each token's index in its sequence, and then its three rotary positions."""
        request, start, stop = span
        positions = np.tile(np.arange(start, stop), (4, 1))
        if request.has_images:
            in_prompt = self._three_axes(request)[:, start : min(stop, len(request.prompt))]
            positions[1:] += self.position_offset(request)
            positions[1:, : in_prompt.shape[1]] = in_prompt
        return positions

    def _three_axes(self, request: Request) -> Positions:
        """Return the `[3, tokens + 1]` positions of a prompt, and of the first token of its completion."""
        if request not in self._prompt_positions:
            assert self.layout.three_axis_positions
            self._prompt_positions[request] = self.layout.three_axis_positions(np.append(request.prompt, 0))
        return self._prompt_positions[request]


def _prompt_ids(span: TokenSpan) -> Tokens:
    """Return the ids of a span, with 0 for those of the completion, which are never an image's."""
    ids = np.zeros(span.stop - span.start, np.int64)
    in_prompt = span.request.prompt[span.start : span.stop]
    ids[: len(in_prompt)] = in_prompt
    return ids
