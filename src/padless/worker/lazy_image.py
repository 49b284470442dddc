"""A PIL image that is fetched and decoded only if user code reads its pixels."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from padless.images.decode import decode_image


class LazyImage(Image.Image):
    """An RGB image of a known size. As in Pillow's own file formats, every use of the pixels calls `load`."""

    def __init__(self, size: tuple[int, int], read_file: Callable[[], bytes]) -> None:
        super().__init__()
        self._mode, self._size = "RGB", size
        self._read_file: Callable[[], bytes] | None = read_file

    def load(self) -> Any:
        if read_file := self._read_file:
            self.im, self._read_file = decode_image(read_file()).im, None
        return super().load()

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, Image.Image) else other)

    def __reduce__(self) -> Any:
        return Image.frombytes, (self.mode, self.size, self.tobytes())
