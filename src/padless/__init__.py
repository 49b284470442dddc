"""Post-train language models without computing padding."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.api import Result, RunFailed, UserError, train

__all__ = ["Result", "RunFailed", "UserError", "train"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the reward worker, which imports this package, starts fast."""
    if name not in __all__:
        raise AttributeError(f"module 'padless' has no attribute {name!r}")
    from padless import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
