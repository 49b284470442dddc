"""Reads each row's images, and puts them in their places in the row's messages.

An image comes in a content part, or in the row's `image` or `images` column. A column's images go where the
messages have `{"type": "image"}` parts, or else `<image>` tags, or else before the first user message's text.
"""

import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from padless.batch import Messages
from padless.chat.fields import format_ignore_override, is_null, normalise_name, parse_literal
from padless.chat.images import ChatImages
from padless.chat.loss_mask import TextSpans
from padless.chat.messages import IMAGE_NAMES, Dialogue, check_unmarked
from padless.config import DataConfig
from padless.data.arrow import read_hub_file
from padless.data.columns import ColumnMap, find_template_columns
from padless.data.examples import short_digest
from padless.data.rows import Row, RowError, RowNumber
from padless.data.unused_columns import IMAGE_SUFFIX
from padless.errors import UserError
from padless.images.decode import check_image, measure_image, read_image_file
from padless.images.identity import (
    IMAGE_TAG,
    MARKER_START,
    SLOT,
    digest_image,
    image_key,
    marked_keys,
    marker,
)
from padless.images.processor import TextOnlyModel
from padless.images.sources import ImageSource, ImageURL, fetch_image, find_source, is_empty_part, is_set
from padless.images.table import KEY_COLLISION, ImageTableWriter, StoredImage

THREADS = min(os.cpu_count() or 1, 8)  # that check images. Each may hold one decoded image
_NUMPY_GAP = re.compile(r"(?<=')\s+(?=')")  # NumPy prints no commas, and Python would join the strings
_PRINTED_BYTES = re.compile(r"""[\[\s]*(?:\{'bytes': )?b['"]""")


class RowImages:
    """Stores the images of one dataset's rows in `table`, and checks in other threads that they decode.

    Attributes:
        keys: The keys of the current row's images.
        depends_on_model: Whether another model, with the same tokenizer, might read the rows differently.
    """

    def __init__(self, data: DataConfig, images: ChatImages, table: ImageTableWriter) -> None:
        self._data, self._images, self._table = data, images, table
        self._ignored = set(IMAGE_NAMES).intersection(map(normalise_name, data.ignore_columns))
        names = {normalise_name(data.columns.images)} if data.columns.images else set(IMAGE_NAMES)
        self._in_template = names & find_template_columns(data)
        self._read_keys: dict[str, int] = {}  # by path or URL
        self._pool = ThreadPoolExecutor(THREADS)  # starts no thread until it has work
        self._checks: deque[tuple[RowNumber, ImageSource, Future[None]]] = deque()
        self._number: RowNumber = 0
        self._folder = Path()
        self._column: list[str] | None = None  # the markers in the row's image column, if it has that column
        self._has_slots = self.depends_on_model = False
        self.keys: set[int] = set()

    def start_row(self, number: RowNumber, folder: Path) -> None:
        """Begin a row, whose relative paths start from `folder`."""
        self._number, self._folder = number, folder
        self._column, self._has_slots = None, False
        self.keys.clear()

    def mark(self, part: Any) -> str:
        """Return the text that stands for a message's image part."""
        column = self._column or []
        if not is_empty_part(part):
            return "" if "images" in self._ignored and not column else self._mark_image(part)
        if self._ignored and not column:
            return ""
        if part.get("index") in range(len(column)):  # its image's position in the column
            return column[int(part["index"])]
        self._has_slots = True
        return SLOT

    def read_column(self, row: Row, columns: ColumnMap) -> list[str]:
        """Return the markers of the images in the row's image column, and put them in the row for rewards."""
        if self._in_template and self._data.strict_columns:
            self._check_template(row)
        if not (keys := [columns[name] for name in IMAGE_NAMES if name in columns]):
            return []
        self._column = []
        filled = {key: values for key in keys if (values := _list_cell(row[key]))}
        # Without strict columns, a column that the model has no use for is not an error.
        if not filled or not (self._data.strict_columns or self._model_sees_images()):
            return []
        if len(filled) > 1:
            raise UserError(
                f"The row has images in both {' and '.join(filled)}. Choose one with "
                f"{self._data.key('columns.images')}."
            )
        ((key, values),) = filled.items()
        try:
            markers = self._column = [self._mark_image(value, key) for value in values]
        except UserError as error:
            if not self._images.are_supported or any(map(_looks_like_image, values)):
                raise
            ignore = format_ignore_override(self._data, key)
            raise UserError(f"{error} If the column {key} does not hold images, set {ignore}.") from error
        is_list = isinstance(row[key], list) or values != [row[key]]
        row[key] = markers if is_list else markers[0]
        return markers

    def place(self, dialogue: Dialogue, markers: list[str], history: Messages) -> None:
        """Put the column's images into the finished dialogue, whose prompt starts with `history`."""
        if not (self._has_slots or self.keys):
            if self._column is not None and self._data.strict_columns:  # the row's cell is empty
                count = _count(dialogue.prompt + (dialogue.replies or [[]])[0], IMAGE_TAG)
                if count and self._model_sees_images():
                    raise self._count_error(IMAGE_TAG, count, 0)
            return
        conversations = [dialogue.prompt + reply for reply in dialogue.replies or [[]]]
        has_slots = any(SLOT in message["content"] for messages in conversations for message in messages)
        in_parts = {text for messages in conversations for text in map(marker, _list_keys(messages))}
        if has_slots or (markers and (_count(conversations[0], IMAGE_TAG) or in_parts)):
            if has_slots or not in_parts.issuperset(markers):  # or the column only repeats the parts' images
                self._fill_places(dialogue, SLOT if has_slots else IMAGE_TAG, markers, history)
        elif markers:
            dialogue.prompt = _put_first(dialogue.prompt, markers)
        messages = [message for part in (dialogue.prompt, *dialogue.replies) for message in part]
        dialogue.digest = short_digest(repr((dialogue.digest, _list_keys(messages))))
        for message in messages:
            if token := self._images.find_image_token(message["content"]):
                raise UserError(
                    f"The row has an image, and its text spells {token}, which this model reserves for "
                    "images. Remove it from the text."
                )

    def count_tokens(self, sequences: list[TextSpans]) -> int:
        """Return the number of image tokens in a row's rendered text. Raise if the text forges an image."""
        count = 0
        for spans in sequences:
            for text in spans:
                if MARKER_START in text:
                    if self._has_slots and SLOT in text:  # in a row that has no image column to read
                        raise self._count_error(SLOT, text.count(SLOT), 0)
                    keys = marked_keys(text)
                    if not self.keys.issuperset(keys):
                        check_unmarked(text)
                    count += sum(self._images.shape(key).num_tokens for key in keys)
        return count

    def wait(self, backlog: int = 0) -> None:
        """Wait until at most `backlog` images are unchecked. Raise for the row of one that is broken."""
        while len(self._checks) > backlog:
            number, source, check = self._checks.popleft()
            try:
                with _naming(source):
                    check.result()
            except UserError as error:
                raise RowError(number, error) from error

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _model_sees_images(self) -> bool:
        self.depends_on_model = True
        return self._images.are_supported

    def _check_template(self, row: Row) -> None:
        """Raise if `data.prompt_template` would show a model that sees images only their paths or bytes."""
        for key, cell in row.items():
            is_named = normalise_name(key) in self._in_template
            if is_named and any(map(_looks_like_image, _list_cell(cell))) and self._model_sees_images():
                raise UserError(
                    f"{self._data.key('prompt_template')} has {{{key}}}, which would put that column in the "
                    f"prompt as text. To show the image, write {IMAGE_TAG} instead."
                )

    def _fill_places(self, dialogue: Dialogue, place: str, markers: list[str], history: Messages) -> None:
        for reply in dialogue.replies or [[]]:
            if (count := _count(dialogue.prompt + reply, place)) != len(markers):
                raise self._count_error(place, count, len(markers))
        later = markers[_count(dialogue.prompt, place) :]
        dialogue.prompt = _fill(dialogue.prompt, place, markers)
        dialogue.replies = [_fill(reply, place, later) for reply in dialogue.replies]
        # Rewards get the prompt as the data has it: with its tags, but with images in its image parts.
        original, own = dialogue.original_prompt, markers[_count(history, place) :]
        if not isinstance(original, str):
            dialogue.original_prompt = _fill(original, SLOT, own)

    def _count_error(self, place: str, num_places: int, num_images: int) -> UserError:
        noun = f"{IMAGE_TAG} tag(s)" if place == IMAGE_TAG else "image part(s) with no image of their own"
        message = f"The messages have {num_places} {noun}, but the row has {num_images} image(s)."
        if not num_places:
            message += " Its image parts stand for other images, or for only some of them."
        elif not num_images and self._column is not None:
            if place == IMAGE_TAG:
                message += f" If the tag is meant as text, set {self._data.key('strict_columns')}=false."
        elif not num_images:
            message += (
                f" Name the images' column in {self._data.key('columns.images')}, or train on the text alone "
                f"with {format_ignore_override(self._data, 'images')}."
            )
        return UserError(message)

    def _mark_image(self, value: Any, column: str = "images") -> str:
        self.depends_on_model = True
        try:
            self._images.require_support()
        except TextOnlyModel as error:
            ignore = format_ignore_override(self._data, column)
            raise UserError(f"{error} To train on the text alone, set {ignore}.") from error
        if isinstance(value, str) and _PRINTED_BYTES.match(value):
            raise UserError("An image's bytes are written as Python prints them. Save the data as Parquet.")
        source = (self._data.source == "hub" and read_hub_file(value)) or find_source(value, self._folder)
        if isinstance(source, bytes):
            key = self._store(source)
        elif (key := self._read_keys.get(str(source), -1)) < 0:
            key = self._read_keys[str(source)] = self._store(source)
        self.keys.add(key)
        return marker(key)

    def _store(self, source: ImageSource) -> int:
        if isinstance(source, Path):
            self._table.watch(source)
            data = read_image_file(source)
        else:
            data = fetch_image(source, self._data.fetch_images) if isinstance(source, ImageURL) else source
        key = image_key(digest := digest_image(data))
        if not (image := self._table.get(key)):
            with _naming(source):
                image = StoredImage(digest, measure_image(data))
            self._table.add(key, image, source if isinstance(source, Path) else data)
            self._checks.append((self._number, source, self._pool.submit(check_image, data)))
        if image.digest != digest:
            raise UserError(KEY_COLLISION)
        return key


@contextmanager
def _naming(source: ImageSource) -> Iterator[None]:
    """Add an image's path or URL to an error about its content."""
    try:
        yield
    except UserError as error:
        if isinstance(source, bytes):
            raise
        raise UserError(f"{source.shown if isinstance(source, ImageURL) else source}: {error}") from error


def _list_cell(cell: Any) -> list[Any]:
    """Return the images in a cell. A CSV file has a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = cell if (parsed := parse_literal(_NUMPY_GAP.sub(",", cell))) is None else parsed
    values = cell if isinstance(cell, list) else [cell]
    return [value for value in values if is_set(value) and not is_null(value)]


def _looks_like_image(value: Any) -> bool:
    return isinstance(value, bytes | dict) or bool(IMAGE_SUFFIX.search(str(value)[-200:]))


def _list_keys(messages: Messages) -> list[int]:
    return [key for message in messages for key in marked_keys(message["content"])]


def _has_places(message: dict[str, Any], place: str) -> bool:
    return place == SLOT or message["role"] != "assistant"  # a reply may well write `<image>` as text


def _count(messages: Messages, place: str) -> int:
    return sum(message["content"].count(place) for message in messages if _has_places(message, place))


def _fill(messages: Messages, place: str, markers: list[str]) -> Messages:
    """Return the messages with each occurrence of `place` replaced by the next of `markers`."""
    remaining, filled = iter(markers), []
    for message in messages:
        first, *rest = (
            message["content"].split(place) if _has_places(message, place) else [message["content"]]
        )
        filled.append(message | {"content": first + "".join(next(remaining, "") + text for text in rest)})
    return filled


def _put_first(prompt: Messages, markers: list[str]) -> Messages:
    """Return the prompt with the images before the text of its first user message, as TRL puts them."""
    for index, message in enumerate(prompt):
        if message["role"] == "user":
            with_images = message | {"content": "".join(markers) + message["content"]}
            return [*prompt[:index], with_images, *prompt[index + 1 :]]
    raise UserError("The row has images, but no user message to put them in.")
