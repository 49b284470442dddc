"""Imports between the packages point one way, as the table in docs/architecture.md lists them."""

import ast
from pathlib import Path

import padless

PACKAGE = Path(padless.__file__).parent
# A package may import only from those before it. `run/__init__.py` re-exports `recipe` from `launch/`.
ORDER = """
    errors terminal paths batch config images parallel layout losses chat worker data envs
    kernels model rewards optim learner engines agents rollout divergence logging checkpoints report
    run launch run.__init__ selftest api cli __init__ __main__
""".split()  # noqa: SIM905
# Each gathers one kind of code from the whole project, and imports nothing of padless until it is called.
IMPORTED_FROM_ANYWHERE = ("padless.model.patches.", "padless.checkpoints.migrate.")


def imported_names(file):
    """Yield the dotted name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer(parts):
    module = ".".join(parts[:2])
    return module if module in ORDER else parts[0]


def test_packages_import_only_from_lower_layers():
    edges = {
        (layer(file.relative_to(PACKAGE).with_suffix("").parts), layer(name.split(".")[1:]))
        for file in PACKAGE.rglob("*.py")
        for name in imported_names(file)
        if name.startswith("padless.") and not name.startswith(IMPORTED_FROM_ANYWHERE)
    }
    assert ("learner", "layout") in edges
    assert [
        (importer, target) for importer, target in edges if ORDER.index(target) > ORDER.index(importer)
    ] == []


def test_the_reference_implementation_imports_nothing_from_padless():
    assert not [name for name in imported_names(PACKAGE / "selftest/oracle.py") if name.startswith("padless")]


def test_no_two_classes_share_a_name():
    names = [
        node.name
        for file in PACKAGE.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
    ]
    assert {name for name in names if names.count(name) > 1} == set()


def test_no_module_uses_hydras_internals():
    imports = (name for file in PACKAGE.rglob("*.py") for name in imported_names(file))
    assert not [name for name in imports if name.startswith("hydra._internal")]
