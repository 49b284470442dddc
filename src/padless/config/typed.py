"""From plain values to a section's dataclass."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.errors import UserError, first_line

T = TypeVar("T")


def typed(schema: type[T], values: Any) -> T:
    """Refuses a key or a type that the schema does not have. Text stays text, even with `${` in it."""
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), escaped(values))))


def resolved(values: Any) -> Any:
    return OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)


def escaped(value: Any) -> Any:
    """What OmegaConf resolves to `value`."""
    if isinstance(value, dict):
        return {key: escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [escaped(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def naming_the_key(section: str = "") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{section}{error.full_key}: {first_line(error)}") from error
