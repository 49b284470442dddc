"""Post-train language models without computing padding."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.api import Result, RunFailed, UserError, train

__all__ = ["Result", "RunFailed", "UserError", "train"]


def __getattr__(name: str) -> Any:
    """Not before they are asked for: the process that runs users' rewards imports this package too."""
    if name not in __all__:
        raise AttributeError(f"module 'padless' has no attribute {name!r}")
    from padless import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
