"""The files that `data.path` stands for, in an order that does not depend on the file system."""

import glob
import re
from pathlib import Path
from typing import Any

from padless.config.data import as_list
from padless.data.arrow import is_saved
from padless.data.rows import listing
from padless.errors import UserError

TABLES = (".csv", ".tsv", ".txt")
FORMATS = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet")
_SPLIT = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])"
)


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(names: Any, split: str | None) -> list[Path]:
    """Files, and folders that `save_to_disk` wrote. `split` picks from a folder that holds several."""
    found = []
    for name in as_list(names):
        for path in _matches(Path(str(name)).expanduser()):
            found += _shards(path, split) if path.is_dir() and not is_saved(path) else [path]
    return found


def has_splits(names: Any) -> bool:
    return all(
        (path / "dataset_dict.json").is_file() or (not is_saved(path) and len(_splits(path)) > 1)
        for name in as_list(names)
        for path in _matches(Path(str(name)).expanduser())
    )


def has_tables(names: Any) -> bool:
    """Whether some of the files are CSV or TSV, whose cells are all text."""
    paths = [path for name in as_list(names) for path in _matches(Path(str(name)).expanduser())]
    inside = [file for path in paths if path.is_dir() for files in _splits(path).values() for file in files]
    return any(format_of(file) in TABLES for file in (*paths, *inside))


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207  (may be absolute)
    if not matches:
        raise UserError(f"There is no file {path.absolute()}.")
    # `**` gives folders as well as what is in them.
    parents = {parent for match in matches for parent in match.parents}
    return sorted(set(matches) - parents, key=_natural)


def _natural(path: Path) -> tuple[list[Any], str]:
    """`part-2` comes before `part-10`."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces)], str(path)


def _splits(folder: Path) -> dict[str, list[Path]]:
    """The folder's data files, by the split that their names give."""
    splits: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*"), key=_natural):
        inner = path.relative_to(folder)
        aside = any(part.startswith((".", "_", "dataset_info", "README", "LICENSE")) for part in inner.parts)
        if format_of(path) in FORMATS and path.is_file() and not aside:
            named = _SPLIT.findall(str(inner).lower())
            splits.setdefault(named[-1] if named else "(unnamed)", []).append(path)
    return splits


def _shards(folder: Path, split: str | None) -> list[Path]:
    splits = _splits(folder)
    if not splits:
        raise UserError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    chosen = split in splits and "(unnamed)" not in splits
    if not chosen and (len(splits) > 1 or split not in (None, "train")):
        raise UserError(
            f"{folder} has the splits {listing(splits)}. Set data.split or data.eval_split to a named one, "
            "or give the files as a glob or a list."
        )
    files = splits.get(split or "") or next(iter(splits.values()))
    unlike = {(path.parent, format_of(path)): str(path.relative_to(folder)) for path in files}
    if len(unlike) > 1:
        raise UserError(
            f"{folder} holds files of several formats or folders ({listing(unlike.values(), 4)}). "
            "Give those that you mean as a glob or a list."
        )
    return files
