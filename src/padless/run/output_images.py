"""The images of the rows that `padless generate` writes, as files in a folder beside the output file."""

import json
import re
from pathlib import Path

from padless.chat.images import ChatImages
from padless.data.rows import Row
from padless.images.decode import find_media_type
from padless.logging.files import log_write_errors
from padless.paths import write_atomically


class OutputImages:
    """Names and saves one batch's images. A file's name is its hash, so each image is written only once."""

    def __init__(self, output: Path, images: ChatImages) -> None:
        self._folder, self._images = output.with_name(f"{output.stem}_images"), images
        self._names: dict[int, str] = {}  # by key

    def with_paths(self, row: Row) -> Row:
        """Return the row with each image as a path that is relative to the output file."""
        return self._images.unmark(row, self._name) if self._images.store else row

    def save(self, lines: list[Row]) -> None:
        """Write the files that these lines name. They keep their bytes, so that SFT gets the same ids."""
        if not self._names:
            return
        used = set(re.findall(r"/([0-9a-f]{32}\.\w+)", json.dumps(lines, default=str)))
        with log_write_errors(self._folder):
            for key, name in self._names.items():
                if name in used and not (self._folder / name).exists():
                    self._folder.mkdir(exist_ok=True)
                    write_atomically(self._folder / name, self._images.store.read(key))

    def _name(self, key: int) -> str:
        if key not in self._names:
            store = self._images.store
            suffix = find_media_type(store.read(key)).removeprefix("image/")
            self._names[key] = f"{store[key].digest.hex()}.{suffix}"
        return f"{self._folder.name}/{self._names[key]}"
