"""Where data and rewards stay for a run and its resumes. They are named by what they hold."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from padless.errors import UserError
from padless.paths import cache_folder


def keep(kind: str, write: Callable[[Path], str]) -> Path:
    """`write` fills a folder and returns its digest. It appears whole, and only its owner can read it."""
    root = cache_folder("python").absolute()
    try:
        root.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft_", dir=root))
        try:
            folder = root / f"{kind}_{write(draft)[:16]}"
            # If an earlier call made it, replacing its files one by one mends it and spares its readers.
            try:
                draft.rename(folder)
            except OSError:
                for file in draft.iterdir():
                    file.replace(folder / file.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        if not error.filename or not Path(error.filename).is_relative_to(root.parent):
            raise
        raise UserError(f"Cannot write in {root}: {error.strerror}. Set PADLESS_CACHE.") from error
    return folder
