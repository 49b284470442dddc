"""File-system helpers: the bundled configs and recipes, the cache folder, file digests and atomic writes."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from padless.errors import UserError

MAX_OPEN_FILES = 65536


def bundled(folder: Literal["conf", "recipes"]) -> Path:
    """Locate `conf/` or `recipes/`: inside the package in a wheel, beside `src/` in a checkout."""
    package = Path(__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder


def recipe_file(recipe: str) -> Path:
    """Return a recipe's script, given the name of a bundled recipe or the path of any `.py` file."""
    path = Path(recipe) if recipe.endswith(".py") else bundled("recipes") / f"{recipe}.py"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in bundled("recipes").glob("*.py")))
        raise UserError(f"There is no recipe {recipe}. Name one of {names}, or a .py file.")
    return path


def cache_folder(name: str) -> Path:
    """Return a subfolder of `$PADLESS_CACHE` (by default `~/.cache/padless`), without creating it."""
    return Path(os.environ.get("PADLESS_CACHE") or "~/.cache/padless").expanduser() / name


def quote_override(path: Path) -> str:
    """Format a path as the value of a Hydra override, quoted if Hydra's grammar would misread it."""
    from hydra.core.override_parser.types import Quote, QuotedString  # `padless --help` needs no Hydra

    text = str(path)
    if re.fullmatch(r"[\w./-]+", text, re.ASCII):
        return text
    return QuotedString(text, Quote.double).with_quotes()


def digest_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 digest of the files' contents, in the given order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file by one rename, so that a crash leaves either the old or the new content."""
    draft = _draft_path(path)
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)  # a private file stays private
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def write_folders_atomically(*folders: Path) -> Iterator[list[Path]]:
    """Yield an empty temporary folder for each of `folders`.

    If the block succeeds, each temporary folder is renamed to replace its counterpart.
    """
    with ExitStack() as stack:
        drafts = [stack.enter_context(draft_folder(_draft_path(folder))) for folder in folders]
        yield drafts
        publish_drafts(dict(zip(drafts, folders)))


@contextmanager
def draft_folder(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Create an empty temporary folder at `path`, and remove it on exit unless it has been renamed.

    Anything that a killed process left at `path` is removed first.
    """
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(mode, parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def publish_drafts(destinations: dict[Path, Path]) -> None:
    """Flush temporary folders to the disk, then rename each to its entry in `destinations`.

    The first is renamed last, so if it exists after a crash, all the others do too.
    """
    for draft in destinations:
        for path in (draft, *draft.rglob("*")):
            _fsync(path)
    for draft, folder in reversed(destinations.items()):
        _replace_folder(draft, folder)
        _fsync(folder.parent)


def _draft_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _replace_folder(draft: Path, folder: Path) -> None:
    """Rename `draft` to `folder`. An existing folder is moved aside first, and restored on failure."""
    backup = folder.with_name(f".{folder.name}.earlier")
    if folder.is_dir() and not folder.is_symlink():
        shutil.rmtree(backup, ignore_errors=True)
        folder.rename(backup)
    try:
        draft.rename(folder)
    finally:
        if backup.exists() and not folder.exists():
            backup.rename(folder)
    shutil.rmtree(backup, ignore_errors=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def raise_open_file_limit() -> None:
    """Let this process open more than the usual 1,024 files, since each agent's connection takes one."""
    import resource  # imported late, so that Windows reaches the error that says it is unsupported

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
