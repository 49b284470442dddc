"""Formats Python values as Hydra overrides that parse back to the same values."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from padless.config.tree import escape_interpolations, override_key
from padless.errors import UserError
from padless.launch.arguments import CONFIG_FLAGS, SWEEP_FLAGS

Overrides = Mapping[str, Any] | Sequence[str]

KEYWORDS = ("null", "true", "false", "inf", "nan")  # words that Hydra does not read as text


def format_overrides(overrides: Overrides) -> list[str]:
    """Return command-line arguments. Flags come first, since Hydra accepts none between two overrides."""
    if isinstance(overrides, Mapping):
        arguments = [text for key, value in overrides.items() for text in _format_override(key, value)]
    elif isinstance(overrides, str) or not all(isinstance(text, str) for text in overrides):
        raise UserError('Give overrides as a dict, {"seed": 1}, or as a list of strings, ["seed=1"].')
    else:
        arguments = list(overrides)
    for argument in arguments:
        if argument in SWEEP_FLAGS or override_key(argument) == "hydra.mode":
            raise UserError("padless.train makes one run. For a sweep, call it in a loop.")
        if argument.startswith("-") and not argument.startswith(tuple(f"{flag}=" for flag in CONFIG_FLAGS)):
            raise UserError(
                f"padless.train takes no {argument}. Its flags are {'=..., '.join(CONFIG_FLAGS)}=..."
            )
    return sorted(arguments, key=lambda argument: not argument.startswith("-"))


def _format_override(key: Any, value: Any) -> Iterator[str]:
    if not isinstance(key, str) or not re.fullmatch(r"[+~]*[\w./@-]+", key):
        raise UserError(f"{key!r} is not a config key, such as optimizer.lr.")
    if key.startswith("-"):
        yield f"{key}={value}"
    elif key.startswith("~") and value is None:
        yield key
    elif isinstance(value, Mapping) and value:
        # ++ allows new keys, as data.template_kwargs needs. The schema still refuses unknown ones.
        for name, inner in value.items():
            yield from _format_override(f"++{key.lstrip('+')}.{_check_name(name, key)}", inner)
    else:
        yield f"{key}={_format_value(value, key)}"


def _format_value(value: Any, key: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return _quote(os.fsdecode(value))
    if isinstance(value, Mapping):
        return (
            "{"
            + ",".join(f"{_check_name(name, key)}:{_format_value(x, key)}" for name, x in value.items())
            + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{','.join(_format_value(item, key) for item in value)}]"
    raise UserError(f"{key} takes text, numbers, or lists and dicts of them, not a {type(value).__name__}.")


def _check_name(name: Any, key: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise UserError(f"{key.lstrip('+')}: Hydra cannot take {name!r} as a key. Use letters, digits and _.")
    return name


def _quote(text: str) -> str:
    """Quote a string unless Hydra would read it back unchanged without quotes."""
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII) and text.lower() not in KEYWORDS:
        return text
    return QuotedString(escape_interpolations(text), Quote.double).with_quotes()
