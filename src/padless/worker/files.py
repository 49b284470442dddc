"""Putting what users' files hold and return into built-in types."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from padless.worker.protocol import Parameters


def parameters(signature: inspect.Signature) -> Parameters:
    return [(each.name, each.kind, each.default is each.empty) for each in signature.parameters.values()]


def signatures(module: Any) -> dict[str, Parameters]:
    found = {}
    for name, value in list(vars(module).items()):
        with suppress(Exception):  # most are not the reward, and a lazy proxy may raise anything
            found[name] = parameters(inspect.signature(value))
    return found


def plain(value: Any, other: Callable[[Any], Any] = str) -> Any:
    """So that the trainer needs none of the file's classes to read it."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(each, other) for key, each in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [plain(each, other) for each in value]
    if hasattr(value, "__float__"):
        with suppress(TypeError):  # SymPy's symbols have the method too
            return float(value)
    return other(value)
