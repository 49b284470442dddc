"""A run: building it from a config, its training loop, evaluation, resuming and memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.launch.recipe import load_recipe, recipe
    from padless.run.build import build_run
    from padless.run.run import Run
    from padless.run.step import Step

__all__ = ["Run", "Step", "build_run", "load_recipe", "recipe"]

_MODULES = {
    "Run": "padless.run.run",
    "Step": "padless.run.step",
    "build_run": "padless.run.build",
    "load_recipe": "padless.launch.recipe",
    "recipe": "padless.launch.recipe",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use. `launch/` imports this package, and `build_run` loads slowly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'padless.run' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
