"""The tokenisation cache, which lets all ranks and all jobs of a sweep tokenise a source only once."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from padless.data.examples import is_complete
from padless.errors import UserError
from padless.paths import cache_folder, digest_files, write_folders_atomically
from padless.terminal import show_progress

ReportFn = Callable[[float, str], None]  # takes the fraction that is done, and a detail such as "1,200 rows"


def get_or_build(settings: Any, name: str, build: Callable[[Path, ReportFn], None]) -> Path:
    """Return the cached folder of examples for these settings, calling `build` to fill it if there is none.

    One process builds under a file lock while the others wait. The main rank shows the progress under `name`.
    """
    root = cache_folder("data")
    key = json.dumps([settings, _digest_code()], sort_keys=True, default=str)
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    if is_complete(folder):
        return folder
    progress = _ProgressFile(folder.with_suffix(".progress"))
    try:
        root.mkdir(parents=True, exist_ok=True)
        with show_progress(f"Tokenising {name}", progress.read), FileLock(folder.with_suffix(".lock")):
            try:
                if not is_complete(folder):  # another process may have built it while this one waited
                    with write_folders_atomically(folder) as (draft,):
                        build(draft, progress.write)
            finally:
                progress.path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {root}: {error.strerror}. Set PADLESS_CACHE."
        ) from error
    return folder


class _ProgressFile:
    """Passes a build's progress through a file, since the builder need not be the main rank."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: tuple[float | None, str] = (None, "")

    def write(self, fraction: float, detail: str) -> None:
        self.path.write_text(json.dumps([fraction, detail]))

    def read(self) -> tuple[float | None, str]:
        """Return the latest progress, or the previous one if the file is missing or being rewritten."""
        with suppress(OSError, ValueError):
            self._last = tuple(json.loads(self.path.read_text()))
        return self._last


@cache
def _digest_code() -> str:
    """Hash the source of `data/` and `chat/`, so that an edit or an upgrade never reuses stale tokens."""
    package = Path(__file__).parents[1]
    return digest_files(sorted([*package.glob("data/*.py"), *package.glob("chat/*.py")]))
