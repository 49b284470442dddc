"""From plain values to a section's dataclass."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.errors import UserError, first_line

T = TypeVar("T")


def to_dataclass(schema: type[T], values: Any) -> T:
    """Refuses a key or a type that the schema does not have. Text stays text, even with `${` in it."""
    return cast(
        T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), escape_interpolations(values)))
    )


def resolve_interpolations(values: Any) -> Any:
    return OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)


def escape_interpolations(value: Any) -> Any:
    """What OmegaConf resolves to `value`."""
    if isinstance(value, dict):
        return {key: escape_interpolations(each) for key, each in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def omegaconf_errors(section: str = "") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{section}{error.full_key}: {first_line(error)}") from error


KeyPath = tuple[str, ...]
Tree = dict[str, Any]


def iter_leaves(config: Tree, above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from iter_leaves(value, (*above, str(name)))
        else:
            yield (*above, str(name)), value


def get_nested(config: Any, key: KeyPath) -> Any:
    """None if there is no such key."""
    for name in key:
        config = config.get(name) if isinstance(config, dict) else None
    return config
