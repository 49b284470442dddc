"""Tokenise once, for all ranks and sweep jobs."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from padless.data.examples import is_complete
from padless.errors import UserError
from padless.paths import cache_folder, digest_files, write_folders_atomically


def get_or_build(settings: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for these settings. It appears whole or not at all."""
    root = cache_folder("data")
    key = json.dumps([settings, _digest_code()], sort_keys=True, default=str)
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    if is_complete(folder):
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not is_complete(folder):  # or whoever held the lock has built it
                with write_folders_atomically(folder) as (draft,):
                    build(draft)
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {root}: {error.strerror}. Set PADLESS_CACHE."
        ) from error
    return folder


@cache
def _digest_code() -> str:
    """Part of the key, so that an edit or an upgrade never meets stale tokens."""
    package = Path(__file__).parents[1]
    return digest_files(sorted([*package.glob("data/*.py"), *package.glob("chat/*.py")]))
