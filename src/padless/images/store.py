"""`ImageStore`, which finds an image's file from its key. It never holds pixels."""

from pathlib import Path
from typing import NamedTuple

from PIL import Image

from padless.errors import UserError
from padless.images.decode import decode_image
from padless.images.identity import digest_image, image_key


class StoredImage(NamedTuple):
    """What is known of an image without decoding it."""

    digest: bytes
    size: tuple[int, int]  # width and height, after any EXIF rotation
    file: Path | bytes  # the image's file, or that file's content


class ImageStore:
    """The images of a run, by key."""

    def __init__(self) -> None:
        self._images: dict[int, StoredImage] = {}

    def add(self, file: Path | bytes) -> int:
        """Check that an image can be decoded, remember where it is, and return its key."""
        data = file.read_bytes() if isinstance(file, Path) else file
        key = image_key(digest := digest_image(data))
        if key not in self._images:
            self._images[key] = StoredImage(digest, decode_image(data).size, file)
        if self._images[key].digest != digest:
            raise UserError("This image's hash collides with another's. Save it again, to change its bytes.")
        return key

    def __getitem__(self, key: int) -> StoredImage:
        return self._images[key]

    def read(self, key: int) -> bytes:
        """Return the content of an image's file."""
        digest, _, file = self[key]
        data = file.read_bytes() if isinstance(file, Path) else file
        if digest_image(data) != digest:
            raise UserError(f"The image {file!s} has changed since the run read its data.")
        return data

    def open(self, key: int) -> Image.Image:
        """Return an image's RGB pixels."""
        return decode_image(self.read(key))
