"""Imports users' files so that each sees the modules in its own folder, and hashes the code they import.

An environment file and a reward file run in one process, and each may have its own `utils.py` beside it. The
`utils.py` that Python finds first keeps the name `utils`. The other is loaded under a unique generated name,
its *alias*, to which `import utils` in its folder is redirected. The standard library and installed packages
come first, so a reward file named `math.py` can still `import math`.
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

# User folders and module aliases are kept in environment variables, so that `multiprocessing` children
# inherit them.
FOLDERS_VARIABLE = "PADLESS_USER_FOLDERS"
ALIAS_PREFIX = "padless_file_"  # an alias is also the name of the variable that holds its module's path


def import_file(path: Path) -> Any:
    """Import a user's file, under a unique generated name if another module already has its name."""
    if path.parent not in _user_folders():
        os.environ[FOLDERS_VARIABLE] = json.dumps([*map(str, _user_folders()), str(path.parent)])
        sys.path.append(str(path.parent))
        _find_user_folder.cache_clear()
    name_is_free = path.stem.isidentifier() and _location(importlib.util.find_spec(path.stem)) == path
    return importlib.import_module(path.stem if name_is_free else _register_alias(path))


def install_import_hooks() -> None:
    """Patch `import` and `importlib.import_module`, so that user code gets the modules in its own folder.

    A finder on `sys.meta_path` would not be enough: Python does not ask it for a name that is already loaded.
    """
    import_statement, import_module = builtins.__import__, importlib.import_module

    def patched_statement(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level:  # a relative import is never ambiguous
            name = _resolve_import(globals or sys._getframe(1).f_globals, name)
        return import_statement(name, globals, locals, fromlist, level)

    def patched_function(name: str, package: str | None = None) -> Any:
        return import_module(_resolve_import(sys._getframe(1).f_globals, name), package)

    builtins.__import__, importlib.import_module = patched_statement, patched_function
    sys.meta_path.append(_AliasFinder())


def is_installed(file: Path) -> bool:
    """Return whether the file belongs to an installed package or to the standard library."""
    in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_site_packages or file.is_relative_to(sysconfig.get_path("stdlib"))


class _AliasFinder:
    """An import finder for the generated names (`padless_file_<hash>`) of user modules whose names clash."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        path = os.environ.get(name) if name.startswith(ALIAS_PREFIX) else None
        if not path:
            return None
        if not Path(path).is_dir():
            return importlib.util.spec_from_file_location(name, path)
        spec = ModuleSpec(name, None)  # a package without `__init__.py`
        spec.submodule_search_locations = [path]
        return spec


def _resolve_import(importer_globals: dict[str, Any], name: str) -> str:
    """Return the name to really import when the module with these globals runs `import name`.

    It differs from `name` only if a module in the importer's folder is hidden by another of that name.
    """
    top, dot, rest = name.partition(".")
    if top in ("", "__main__") or top in sys.stdlib_module_names:
        return name
    folder = _find_user_folder(importer_globals.get("__file__"))
    return _resolve_in_folder(folder, top) + dot + rest if folder else name


@cache
def _find_user_folder(file: str | None) -> Path | None:
    """Return the innermost folder of a loaded reward or environment file that contains `file`, or None."""
    folders = [folder for folder in _user_folders() if file and Path(file).is_relative_to(folder)]
    if not folders:
        return None
    innermost = max(folders, key=lambda folder: len(folder.parts))
    # Packages in a virtual environment inside the user's folder are not user code.
    return None if is_installed(Path(str(file)).relative_to(innermost)) else innermost


@cache
def _resolve_in_folder(folder: Path, name: str) -> str:
    """Return a unique name for the folder's module `name` if another user module hides it, else `name`."""
    local = _location(PathFinder.find_spec(name, [str(folder)]))
    if not local:
        return name
    default = _location(importlib.util.find_spec(name))
    if not default or default == local or is_installed(default):
        return name
    # A local directory without `__init__.py` may be only data, or a library's git clone. So import it only if
    # the competing module is in the folder of another reward or environment file.
    module_path = default.parent if default.name == "__init__.py" else default
    if local.is_file() or module_path.parent in _user_folders():
        return _register_alias(local)
    return name


def _location(spec: ModuleSpec | None) -> Path | None:
    """Return a module's file, or the directory of a package that has no `__init__.py`."""
    if spec is None:
        return None
    paths = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return Path(str(next(iter(paths)))).resolve() if paths else None


def _register_alias(path: Path) -> str:
    """Make the module at `path` importable under a unique name, and return that name.

    The name is a hash of the path, so that it is the same in every process and pickling works.
    """
    name = ALIAS_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    os.environ[name] = str(path)
    return name


def _user_folders() -> list[Path]:
    """Return the folders of the users' files that have been imported."""
    return [Path(folder) for folder in json.loads(os.environ.get(FOLDERS_VARIABLE, "[]"))]


def source_digest(name: str | None) -> str | None:
    """Hash a user's file and the local modules that it imports, or return None if there is no such file.

    The trainer uses this to notice changed code when it resumes a run. Nothing is executed, and moving the
    folder does not change the hash.
    """
    if not name:
        return None
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        return None
    sources, to_visit = {}, [path]
    while to_visit:
        file = to_visit.pop()
        if file not in sources:
            sources[file] = file.read_bytes()
            to_visit += _imported_files(file, sources[file], path.parent)
    digests = (hashlib.sha256(sources[file]).digest() for file in (path, *sorted(sources.keys() - {path})))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _imported_files(file: Path, source: bytes, root: Path) -> Iterator[Path]:
    """Yield the local files that the import statements in `source` would load."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # importing the file will report the error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _module_files(start, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, dotted_name: str) -> Iterator[Path]:
    """Yield the files of a module and of its parent packages, since importing `a.b` runs `a` too."""
    for name in filter(None, dotted_name.split(".")):
        yield from filter(Path.is_file, (folder / f"{name}.py", folder / name / "__init__.py"))
        folder /= name
