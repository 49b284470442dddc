"""A run: building it from a config, its training loop, evaluation, resuming and memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.launch.recipe import load_recipe, recipe
    from padless.run.run import Run
    from padless.run.step import Step

__all__ = ["Run", "Step", "load_recipe", "recipe"]

_MODULES = {
    "Run": "padless.run.run",
    "Step": "padless.run.step",
    "load_recipe": "padless.launch.recipe",
    "recipe": "padless.launch.recipe",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, because `launch/` itself imports this package."""
    if name not in _MODULES:
        raise AttributeError(f"module 'padless.run' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
