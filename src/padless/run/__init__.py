"""A run: building it from a config, its training loop, evaluation, resuming and memory."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.launch.command import recipe
    from padless.run.run import Run
    from padless.run.step import Step

__all__ = ["Run", "Step", "recipe"]


def __getattr__(name: str) -> Any:
    import importlib

    modules = {"Run": "padless.run.run", "Step": "padless.run.step", "recipe": "padless.launch.command"}
    if name not in modules:
        raise AttributeError(f"module 'padless.run' has no attribute {name!r}")
    return getattr(importlib.import_module(modules[name]), name)
