"""Python's values as the overrides that Hydra reads back as those values."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from padless.config.tree import escape_interpolations
from padless.errors import UserError

Overrides = Mapping[str, Any] | Sequence[str]

FLAGS = ("--config-name", "--config-dir", "--config-path")
KEYWORDS = ("null", "true", "false", "inf", "nan")


def as_arguments(overrides: Overrides) -> list[str]:
    """Hydra's strings stay as they are. Flags come first, since Hydra takes its overrides side by side."""
    if isinstance(overrides, Mapping):
        arguments = [each for key, value in overrides.items() for each in _arguments(key, value)]
    elif isinstance(overrides, str) or not all(isinstance(each, str) for each in overrides):
        raise UserError('Give overrides as a dict, {"seed": 1}, or as a list of strings, ["seed=1"].')
    else:
        arguments = list(overrides)
    for each in arguments:
        if each in ("-m", "--multirun") or key_of(each) == "hydra.mode":
            raise UserError("padless.train makes one run. For a sweep, call it in a loop.")
        if each.startswith("-") and not each.startswith(tuple(f"{flag}=" for flag in FLAGS)):
            raise UserError(f"padless.train takes no {each}. Its flags are {'=..., '.join(FLAGS)}=...")
    return sorted(arguments, key=lambda each: not each.startswith("-"))


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def _arguments(key: Any, value: Any) -> Iterator[str]:
    if not isinstance(key, str) or not re.fullmatch(r"[+~]*[\w./@-]+", key):
        raise UserError(f"{key!r} is not the key of a setting, such as optimizer.lr.")
    if key.startswith("-"):
        yield f"{key}={value}"
    elif key.startswith("~") and value is None:
        yield key
    elif isinstance(value, Mapping) and value:
        # These may be new, as in data.template_kwargs. The schema still refuses a key that it lacks.
        for name, inner in value.items():
            yield from _arguments(f"++{key.lstrip('+')}.{_name(name, key)}", inner)
    else:
        yield f"{key}={_written(value, key)}"


def _written(value: Any, key: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return _text(os.fsdecode(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_name(name, key)}:{_written(x, key)}" for name, x in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_written(each, key) for each in value)}]"
    raise UserError(f"{key} takes text, numbers, or lists and dicts of them, not a {type(value).__name__}.")


def _name(name: Any, key: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise UserError(f"{key.lstrip('+')}: Hydra cannot take {name!r} as a key. Use letters, digits and _.")
    return name


def _text(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII) and text.lower() not in KEYWORDS:
        return text
    return QuotedString(escape_interpolations(text), Quote.double).with_quotes()
