"""Keeps the images that arise during a run, such as screenshots, for as long as their episodes exist.

An episode refers to its images, so they leave the store with the last reference to it, whether that is held
by a step, by generation that runs ahead of training, or by a recipe's own buffer.
"""

from pathlib import Path
from typing import Any

from padless.chat.images import ChatImages
from padless.errors import UserError
from padless.images.identity import marked_keys
from padless.images.store import ImageStore


class HeldImage:
    """Owns one use of an image that was added to the store, and releases it when it is garbage collected."""

    def __init__(self, store: ImageStore, key: int) -> None:
        self._store, self._key = store, key

    def __del__(self) -> None:
        self._store.release(self._key)

    def __reduce__(self) -> Any:
        return tuple, ()  # a copy must not release the image a second time


HeldImages = dict[int, HeldImage]  # by key


def take_images(*holders: HeldImages) -> HeldImages:
    """Move images out of their holders, into a new one.

    Futures and exceptions form reference cycles, which would keep the images until a full garbage collection.
    """
    taken: HeldImages = {}
    for holder in holders:
        taken |= holder
        holder.clear()
    return taken


class CannotSeeImages(Exception):
    """The model can be shown no image at all, which stops the run. A bad image only fails its episode."""


def mark_and_hold(images: ChatImages, held: HeldImages, part: Any, folder: Path | None = None) -> str:
    """Return an image part's marker, and add the image to `held`. Without a `folder`, paths are refused."""
    try:
        images.require_support()
    except UserError as error:
        raise CannotSeeImages(str(error)) from error
    [key] = marked_keys(marker := images.mark(part, folder))
    held[key] = HeldImage(images.store, key)
    return marker
