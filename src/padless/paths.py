"""Where the configs and recipes are: inside the package in a wheel, beside `src/` in a checkout."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from padless.errors import UserError


def bundled(folder: Literal["conf", "recipes"]) -> Path:
    package = Path(__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder


def recipe_file(recipe: str) -> Path:
    """One of ours by its name, or any by its path."""
    path = Path(recipe) if recipe.endswith(".py") else bundled("recipes") / f"{recipe}.py"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in bundled("recipes").glob("*.py")))
        raise UserError(f"There is no recipe {recipe}. Name one of {names}, or a .py file.")
    return path


def quote_override(path: Path) -> str:
    """The value that Hydra reads back as this path."""
    from hydra.core.override_parser.types import Quote, QuotedString  # `padless --help` needs no Hydra

    text = str(path)
    return (
        text if re.fullmatch(r"[\w./-]+", text, re.ASCII) else QuotedString(text, Quote.double).with_quotes()
    )


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("PADLESS_CACHE") or "~/.cache/padless").expanduser() / name
