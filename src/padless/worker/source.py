"""Which code a user's file stands for, found without running it."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path


def source_digest(name: str | None) -> str | None:
    """Changes with the file and with the modules beside it that it imports, and not with their folder."""
    if not name or not (path := Path(name).expanduser().resolve()).is_file():
        return None
    sources, waiting = {}, [path]
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = file.read_bytes()
            waiting += _imported_files(file, sources[file], path.parent)
    digests = (hashlib.sha256(sources[file]).digest() for file in (path, *sorted(sources.keys() - {path})))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _imported_files(file: Path, source: bytes, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # importing it will say so
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(root, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _files_along(start, f"{node.module or ''}.{alias.name}")


def _files_along(folder: Path, dotted: str) -> Iterator[Path]:
    """Importing `a.b` runs `a` too."""
    for name in filter(None, dotted.split(".")):
        yield from filter(Path.is_file, (folder / f"{name}.py", folder / name / "__init__.py"))
        folder /= name
