"""Helpers for a config in the form of nested dicts, and its conversion to a typed dataclass."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.errors import UserError, first_line

T = TypeVar("T")
KeyPath = tuple[str, ...]  # ("optimizer", "lr")
Tree = dict[str, Any]


def iter_leaves(config: Tree, parent: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and the value of everything in `config` that is not itself a dict."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from iter_leaves(value, (*parent, str(name)))
        else:
            yield (*parent, str(name)), value


def get_nested(config: Any, key: KeyPath) -> Any:
    """Return the value at the path `key`, or None if there is none."""
    for name in key:
        config = config.get(name) if isinstance(config, dict) else None
    return config


def override_key(override: str) -> str:
    """Return the key or group that an override sets: `optimizer.lr` for `+optimizer.lr=1e-5`."""
    return override.partition("=")[0].lstrip("+~")


@lru_cache(maxsize=32)
def structured_config(schema: type) -> DictConfig:
    """Return a dataclass's defaults as a typed OmegaConf config. It is cached, so do not change it."""
    return cast(DictConfig, OmegaConf.structured(schema))


def to_dataclass(schema: type[T], values: Any) -> T:
    """Build a `schema` instance from resolved values, refusing keys and types that the schema lacks.

    Strings are taken literally, even if they contain `${`.
    """
    merged = OmegaConf.merge(structured_config(cast(type, schema)), escape_interpolations(values))
    return cast(T, OmegaConf.to_object(merged))


def resolve_interpolations(values: Any) -> Any:
    """Return a copy of `values` in which every `${...}` is replaced by its value."""
    return OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)


def escape_interpolations(value: Any) -> Any:
    """Escape each `${` in the strings of `value`, so that OmegaConf reads them literally."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def omegaconf_errors(prefix: str = "") -> Iterator[None]:
    """Turn an OmegaConf error into a one-line `UserError` that starts with `prefix` and the faulty key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{prefix}{error.full_key}: {first_line(error)}") from error
