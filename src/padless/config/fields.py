"""Config fields that know their allowed values."""

import math
from dataclasses import field, fields, is_dataclass
from typing import Any

from padless.errors import UserError


def choice(default: str, *others: str | bool) -> Any:
    allowed = (default, *others)
    wanted = " or ".join(str(each).lower() for each in allowed)
    return field(default=default, metadata={"test": allowed.__contains__, "wanted": wanted})


def number(
    default: float | None, at_least: float | None = None, above: float | None = None, below: float = math.inf
) -> Any:
    def test(value: float) -> bool:
        return (at_least is None or value >= at_least) and (above is None or value > above) and value < below

    bounds = {"at least": at_least, "above": above, "below": below}
    wanted = " and ".join(f"{words} {x}" for words, x in bounds.items() if x not in (None, math.inf))
    return field(default=default, metadata={"test": test, "wanted": wanted or "finite"})


def validate(config: Any, prefix: str = "") -> None:
    """Check every field, then call each section's `check`, which holds its cross-field rules."""
    for spec in fields(config):
        value = getattr(config, spec.name)
        if is_dataclass(value):
            validate(value, f"{prefix}{spec.name}.")
        elif value is not None and "test" in spec.metadata and not spec.metadata["test"](value):
            raise UserError(f"{prefix}{spec.name} must be {spec.metadata['wanted']}, not {value!r}.")
    if hasattr(config, "check"):
        config.check()
