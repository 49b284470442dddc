"""The images that user code returns to the trainer, and those of the prompt that an agent is given."""

from pathlib import Path
from typing import Any

from padless.batch import Example
from padless.chat.held_images import CannotSeeImages, HeldImages, mark_and_hold
from padless.chat.images import ChatImages, to_parts
from padless.chat.transcript import prompt_with_images
from padless.envs.results import InvalidResult, MarkImage
from padless.errors import UserError
from padless.images.identity import is_marked
from padless.images.store import ImageStore
from padless.worker.images import MediaPart


class UnusableImage(InvalidResult):
    """An image is broken or too large, which may be so in a single episode."""


def collect_images(images: ChatImages) -> tuple[HeldImages, MarkImage]:
    """Return an empty collection, and a function that adds an image of user code's result to it."""
    held: HeldImages = {}

    def mark(part: MediaPart) -> str:
        if "image" not in part.kind:
            noun = "audio" if "audio" in part.kind else "a video"
            raise InvalidResult(f"returned {noun}, but padless shows a model only text and images.")
        # An MCP result may come from another machine, so only transformers' form may name a local file.
        folder = Path() if "image" in part.fields and "data" not in part.fields else None
        try:
            return mark_and_hold(images, held, part.fields, folder)
        except CannotSeeImages as error:
            raise InvalidResult(f"returned an image. {error}") from None
        except UserError as error:
            raise UnusableImage(f"returned an unusable image: {error}") from None

    return held, mark


def to_openai_prompt(example: Example, store: ImageStore, with_columns: bool) -> str | list[dict[str, Any]]:
    """Return an agent's prompt, as messages or one message's content, with images as `image_url` parts.

    `with_columns` adds the images of the row's image column, where the model would be shown them.
    """

    def to_part(key: int) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": store.data_url(key)}}

    def convert(content: str) -> Any:
        return to_parts(content, to_part) if is_marked(content) else content

    prompt = example.prompt
    if with_columns:
        shown = prompt_with_images(example)
        prompt = shown[-1]["content"] if isinstance(prompt, str) and isinstance(shown, list) else shown
    if isinstance(prompt, str):
        return convert(prompt)
    return [message | {"content": convert(message["content"])} for message in prompt]
