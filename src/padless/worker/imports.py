"""Importing users' files, so that each gets the modules in its own folder.

An environment and its rewards share a process, and both may have a `utils.py` beside them. A module keeps its
name if Python finds it by that name. If Python would find another, code in its folder gets it under an alias.
The standard library and installed packages come first, so a reward in `math.py` can still `import math`.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

# These are environment variables, so that processes which `multiprocessing` spawns import the same modules.
FOLDERS = "PADLESS_USER_FOLDERS"
ALIAS = "padless_file_"  # an alias starts with this, and is the variable that holds the module's path


def import_file(path: Path) -> Any:
    if path.parent not in _folders():
        os.environ[FOLDERS] = json.dumps([*map(str, _folders()), str(path.parent)])
        sys.path.append(str(path.parent))
        _folder_of.cache_clear()
    has_its_name = path.stem.isidentifier() and _location(importlib.util.find_spec(path.stem)) == path
    return importlib.import_module(path.stem if has_its_name else _alias(path))


def install_import_hooks() -> None:
    """Hooks both ways of importing. A finder would not do: it is not asked for a name that is loaded."""
    import_statement, import_module = builtins.__import__, importlib.import_module

    def by_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        name = name if level else _name_for(globals or sys._getframe(1).f_globals, name)
        return import_statement(name, globals, locals, fromlist, level)

    def by_function(name: str, package: str | None = None) -> Any:
        return import_module(_name_for(sys._getframe(1).f_globals, name), package)

    builtins.__import__, importlib.import_module = by_statement, by_function
    sys.meta_path.append(_AliasFinder())


def is_installed(file: Path) -> bool:
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_library or file.is_relative_to(sysconfig.get_path("stdlib"))


class _AliasFinder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not (path := name.startswith(ALIAS) and os.environ.get(name)):
            return None
        if not Path(path).is_dir():
            return importlib.util.spec_from_file_location(name, path)
        spec = ModuleSpec(name, None)  # a package without `__init__.py`
        spec.submodule_search_locations = [path]
        return spec


def _name_for(importer: dict[str, Any], name: str) -> str:
    """The name under which to import `name`, for the module with the globals `importer`."""
    top, dot, rest = name.partition(".")
    if top in ("", "__main__") or top in sys.stdlib_module_names:
        return name
    if not (folder := _folder_of(importer.get("__file__"))):
        return name
    return _name_in(folder, top) + dot + rest


@cache
def _folder_of(file: str | None) -> Path | None:
    """The innermost folder of a user's file that holds `file`."""
    holders = [folder for folder in _folders() if file and Path(file).is_relative_to(folder)]
    if not holders:
        return None
    folder = max(holders, key=lambda each: len(each.parts))
    return None if is_installed(Path(str(file)).relative_to(folder)) else folder  # as in its .venv


@cache
def _name_in(folder: Path, name: str) -> str:
    if not (own := _location(PathFinder.find_spec(name, [str(folder)]))):
        return name
    found = _location(importlib.util.find_spec(name))
    if not found or found == own or is_installed(found):
        return name
    # A plain directory may hold data, or be a clone of a library. It outranks only another file's neighbour.
    is_neighbour = (found.parent if found.name == "__init__.py" else found).parent in _folders()
    return _alias(own) if own.is_file() or is_neighbour else name


def _location(spec: ModuleSpec | None) -> Path | None:
    """A module's file, or the directory of a package that has none."""
    places = spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)
    return Path(str(next(iter(places)))).resolve() if places else None


def _alias(path: Path) -> str:
    """The same on every rank, so that an object of the module's can be pickled."""
    name = ALIAS + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    os.environ[name] = str(path)
    return name


def _folders() -> list[Path]:
    return [Path(folder) for folder in json.loads(os.environ.get(FOLDERS, "[]"))]


# MERGED: Which code a user's file stands for, found without running it.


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
