"""The identity of an image: a *key* that is a hash of its file, and the text and token ids that carry it.

transformers gives every image the same placeholder token, so two prompts that differ only in their pixels
have the same ids. padless gives each token of each image an id of its own, which is negative and holds the
image's key and the token's index in that image. Before tokenising, an image is a *marker* in its message's
text, which also holds the key.

Whatever compares or hashes texts or ids therefore tells images apart without knowing about them: the prefix
tree, the KV cache, transcripts, the held-out split and the data's fingerprint. And code that forgets to
replace an image's ids fails on the negative numbers, instead of showing the model the wrong image.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from padless.batch import Tokens

KEY_BITS, INDEX_BITS = 47, 16  # and one bit for the sign
MAX_IMAGE_TOKENS = 2**INDEX_BITS

# A marker's delimiters are noncharacters, which Unicode reserves for a program's internal use.
MARKER_START, MARKER_END = "\ufdd0", "\ufdd1"
MARKER = re.compile(f"{MARKER_START}([0-9a-f]{{12}}){MARKER_END}")
SLOT = f"{MARKER_START}image{MARKER_END}"  # the place of an image that the row's image column is to fill
IMAGE_TAG = "<image>"  # an image's place in a user's text, as in verl and LlamaFactory, whatever the model


def digest_image(data: bytes) -> bytes:
    """Return a hash of an image file's bytes."""
    return hashlib.sha256(data).digest()[:16]


def image_key(digest: bytes) -> int:
    """Return the key of the image with this digest. `ImageStore` refuses two images with one key."""
    return int.from_bytes(digest) % 2**KEY_BITS


def format_key(key: int) -> str:
    """Return a key as text, as markers and logs have it."""
    return f"{key:012x}"


def marker(key: int) -> str:
    """Return the text that stands for an image inside a message's content."""
    return f"{MARKER_START}{format_key(key)}{MARKER_END}"


def is_marked(text: str) -> bool:
    """Return whether a text holds an image."""
    return MARKER_START in text and MARKER.search(text) is not None


def marked_keys(text: str) -> list[int]:
    """Return the key of each image in a text, in order."""
    return [int(key, 16) for key in MARKER.findall(text)]


def with_tags(text: str) -> str:
    """Return a text with `<image>` in place of each image, for where only a string will do."""
    return MARKER.sub(IMAGE_TAG, text)


def without_markers(value: Any) -> Any:
    """Return a nested value in which no string can pass for an image: U+FFFD replaces a marker's start."""
    if isinstance(value, str):
        return value.replace(MARKER_START, "\ufffd") if MARKER_START in value else value
    if isinstance(value, dict):
        return {without_markers(name): without_markers(item) for name, item in value.items()}
    return list(map(without_markers, value)) if isinstance(value, list) else value


def image_token_ids(key: int, count: int) -> Tokens:
    """Return the `count` ids that replace an image's placeholder tokens."""
    return join_image_ids(key, np.arange(count, dtype=np.int64))


def join_image_ids(keys: Tokens | int, indices: Tokens) -> Tokens:
    """Return the ids of image tokens, given each one's image key and its index among that image's tokens."""
    return ~(keys * MAX_IMAGE_TOKENS + indices)


def split_image_ids(ids: Tokens) -> tuple[Tokens, Tokens]:
    """Return, for the ids of image tokens, each one's image key and its index among that image's tokens."""
    return np.divmod(~ids, MAX_IMAGE_TOKENS)


def has_images(tokens: Tokens) -> bool:
    return bool(len(tokens) and tokens.min() < 0)


def image_keys(tokens: Tokens) -> list[int]:
    """Return the keys of the distinct images that have a token in `tokens`, in order of appearance."""
    keys, _ = split_image_ids(tokens[tokens < 0].astype(np.int64))
    return list(dict.fromkeys(keys[np.diff(keys, prepend=-1) != 0].tolist()))


def count_images(tokens: Tokens) -> int:
    """Return the number of images that begin in `tokens`. One that is shown twice counts twice."""
    return int(np.count_nonzero(split_image_ids(tokens[tokens < 0])[1] == 0)) if has_images(tokens) else 0


def image_runs(tokens: Tokens) -> list[range]:
    """Return each run of consecutive image tokens. An image has several if text separates its tiles."""
    edges = np.flatnonzero(np.diff(tokens < 0, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]


def is_inside_image(tokens: Tokens | Sequence[int], cut: int) -> bool:
    """Return whether cutting `tokens` before index `cut` separates two adjacent image tokens."""
    return 0 < cut < len(tokens) and tokens[cut - 1] < 0 and tokens[cut] < 0


def to_placeholders(tokens: Tokens, placeholder_id: int) -> Tokens:
    """Return the ids as the model's own processor would give them."""
    return np.where(tokens < 0, placeholder_id, tokens)
