"""Dataclass fields that carry a config key's help text, its allowed values and its resume policy."""

import copy
import math
from dataclasses import InitVar, dataclass, field, fields, is_dataclass
from enum import Enum
from typing import Any

from padless.errors import UserError


class Resume(Enum):
    """Whether a resumed run may change a key. A field that states no policy has its section's."""

    FREE = "yes"  # the key affects speed, memory, reporting or the run's length
    SAME_DATA = "same tokens"  # the tokenised training data is compared instead of the key
    SAME_FILES = "same files"  # the key is a location, so the files that it points to are compared instead
    BRANCH = "branch only"  # the key changes what is optimised; this is the default policy
    NEVER = "no"  # the key changes what the checkpoint's tensors mean, so not even a branch may change it


def setting(default: Any, *, help: str = "", resume: Resume | None = None, **metadata: Any) -> Any:
    """Declare a config key. Each instance gets its own copy of a list or dict default."""
    metadata |= {"help": help, "resume": resume}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def choice(default: str | None, *others: str | bool, help: str = "", resume: Resume | None = None) -> Any:
    """Declare a config key whose value is `default` or one of `others`."""
    values = (default, *others)
    allowed = " or ".join("null" if value is None else str(value).lower() for value in values)
    return setting(default, help=help, resume=resume, is_allowed=values.__contains__, allowed=allowed)


def number(
    default: float | None,
    at_least: float | None = None,
    above: float | None = None,
    below: float = math.inf,
    *,
    help: str = "",
    resume: Resume | None = None,
) -> Any:
    """Declare a config key whose value is a finite number within the given bounds."""

    def is_allowed(value: float) -> bool:
        return (at_least is None or value >= at_least) and (above is None or value > above) and value < below

    bounds = {"at least": at_least, "above": above, "below": below}
    allowed = " and ".join(f"{words} {x}" for words, x in bounds.items() if x not in (None, math.inf))
    return setting(default, help=help, resume=resume, is_allowed=is_allowed, allowed=allowed or "finite")


def section(schema: type, *, resume: Resume | None = None) -> Any:
    """Declare a nested section. `resume` applies to each of its keys that states no policy of its own."""
    return field(default_factory=schema, metadata={"resume": resume})


@dataclass
class LocatedSection:
    """A section that can appear at several places in the config, and knows at which one it stands.

    `RewardConfig`, for example, is both `reward` and `data.sources.<name>.reward`. Messages name a key with
    `key()`, so that they show it as the user has to type it.
    """

    # An InitVar survives `dataclasses.replace`, yet is no config key and enters no digest or comparison.
    location: InitVar[str] = field(default="", kw_only=True)

    def __post_init__(self, location: str) -> None:
        vars(self)["location"] = location

    def _key(self, usual_location: str, name: str) -> str:
        return f"{vars(self)['location'] or usual_location}.{name}"


def validate(config: Any, prefix: str = "") -> None:
    """Check every field's value, then call each section's `check` method for rules that span fields."""
    for spec in fields(config):
        value, is_allowed = getattr(config, spec.name), spec.metadata.get("is_allowed")
        if is_dataclass(value):
            validate(value, f"{prefix}{spec.name}.")
        elif value is not None and is_allowed and not is_allowed(value):
            raise UserError(f"{prefix}{spec.name} must be {spec.metadata['allowed']}, not {value!r}.")
    if hasattr(config, "check"):
        config.check()
