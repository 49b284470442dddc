"""Imports point one way."""

import ast
from pathlib import Path

import padless

PACKAGE = Path(padless.__file__).parent
# A part may import from the rows above its own.
LAYERS = [
    {"errors", "terminal", "batch", "notation"},
    {"machine"},
    {"config", "paths"},
    {"parallel", "needs"},
    {"layout", "losses", "data", "worker"},
    {"envs"},
    {"rewards"},
    {"model"},
    {"learner", "rollout", "job"},
    {"logging", "checkpoints", "cached_scores", "divergence"},
    {"report", "startup"},
    {"evaluation"},
    {"run"},
    {"selftest", "serving", "api"},
    {"cli"},
    {"__init__", "__main__"},
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_part_imports_from_its_own_layer_or_a_later_one():
    depth = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    edges = {
        (file.relative_to(PACKAGE).parts[0].removesuffix(".py"), name.split(".")[1])
        for file in PACKAGE.rglob("*.py")
        for name in imports(file)
        if name.startswith("padless.")
    }
    assert ("learner", "layout") in edges
    assert [(a, b) for a, b in edges if a != b and depth[b] >= depth[a]] == []


def test_the_plan_needs_no_torch():
    for name in ("plan", "balance", "prefixes", "padding"):
        assert not [each for each in imports(PACKAGE / "layout" / f"{name}.py") if each.startswith("torch")]


def test_the_oracle_shares_no_code_with_what_it_judges():
    assert not [each for each in imports(PACKAGE / "selftest" / "oracle.py") if each.startswith("padless")]
