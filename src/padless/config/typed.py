"""From plain values to a section's dataclass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.errors import UserError, first_line

T = TypeVar("T")


def typed(schema: type[T], values: Any) -> T:
    """Resolves interpolations, and refuses a key or a type that the schema does not have."""
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))


@contextmanager
def naming_the_key(section: str = "") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{section}{error.full_key}: {first_line(error)}") from error
