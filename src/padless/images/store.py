"""`ImageStore`, which finds an image's file from its key. It never holds pixels."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from padless.errors import UserError
from padless.images.decode import (
    check_image,
    decode_image,
    find_media_type,
    measure_image,
    read_image_file,
    to_data_url,
)
from padless.images.identity import digest_image, image_key
from padless.images.table import KEY_COLLISION, ImageTable, ImageTableWriter, StoredImage


class ImageStore:
    """The images of a run, by key. It is safe to use from several threads.

    The datasets' images are in tables on disk. Those that arrive during the run, as an environment's
    screenshots do, are held in memory as files' bytes, from `add` until `release`.
    """

    def __init__(self) -> None:
        self._tables: dict[Path, ImageTable] = {}
        self._writer: ImageTableWriter | None = None
        self._added: dict[int, tuple[StoredImage, bytes]] = {}
        self._uses: Counter[int] = Counter()
        self._released: deque[int] = deque()  # keys that `_uses` does not reflect yet
        self._lock = threading.Lock()

    def attach(self, folder: Path, table: ImageTable) -> None:
        """Make a tokenised dataset's images available."""
        for other in self._tables.values():
            table.check_apart_from(other)
        self._tables = self._tables | {folder: table}  # another thread may be iterating over the old dict

    @contextmanager
    def writing(self, folder: Path) -> Iterator[ImageTableWriter]:
        """Yield the writer of a dataset's table. Its images' sizes can be looked up while it is open."""
        self._writer = writer = ImageTableWriter(folder)
        try:
            yield writer
        finally:
            self._writer = None
            writer.close()

    def add(self, file: Path | bytes, size: tuple[int, int] | None = None) -> int:
        """Check that an image can be decoded, keep it until `release`, and return its key.

        Give the `size` of an image that another rank has checked already.
        """
        data = read_image_file(file) if isinstance(file, Path) else file  # the file may be overwritten later
        key = image_key(digest := digest_image(data))
        if not (image := self._get(key)):
            image = StoredImage(digest, size or measure_image(data))
            if not size:
                check_image(data)
        if image.digest != digest:
            raise UserError(KEY_COLLISION)
        with self._lock:
            self._added.setdefault(key, (image, data))
            self._uses[key] += 1
        self._forget_released()
        return key

    def release(self, key: int) -> None:
        """Undo one `add`. An image is forgotten once all are undone, unless a dataset has it."""
        self._released.append(key)
        self._forget_released()

    def is_in_dataset(self, key: int) -> bool:
        """Return whether every rank finds this image in a dataset, and so needs no `add`."""
        return any(table.get(key) for table in self._tables.values())

    def __bool__(self) -> bool:
        """Return whether there is any image, so that a run on text need not look for markers."""
        return bool(self._tables or self._added)

    def __contains__(self, key: int) -> bool:
        return self._get(key) is not None

    def __getitem__(self, key: int) -> StoredImage:
        if image := self._get(key):
            return image
        raise KeyError(key)

    def read(self, key: int) -> bytes:
        """Return the content of an image's file."""
        if added := self._added.get(key):
            return added[1]
        for table in self._tables.values():
            if image := table.get(key):
                file = table.file(key)
                data = read_image_file(file) if isinstance(file, Path) else file
                if isinstance(file, Path) and digest_image(data) != image.digest:
                    raise UserError(f"The image {file} has changed since the run read its data.")
                return data
        raise KeyError(key)

    def open(self, key: int) -> Image.Image:
        """Return an image's RGB pixels."""
        return decode_image(self.read(key))

    def data_url(self, key: int) -> str:
        """Return an image's file as a data URL."""
        data = self.read(key)
        return to_data_url(data, find_media_type(data))

    def _forget_released(self) -> None:
        # Never wait for the lock: the garbage collector may call `release` in the thread that holds it.
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    self._uses[key := self._released.popleft()] -= 1
                    if self._uses[key] <= 0:
                        del self._uses[key]
                        self._added.pop(key, None)
            finally:
                self._lock.release()

    def _get(self, key: int) -> StoredImage | None:
        if added := self._added.get(key):
            return added[0]
        tables: list[ImageTable | ImageTableWriter] = [*filter(None, [self._writer]), *self._tables.values()]
        return next(filter(None, (table.get(key) for table in tables)), None)
