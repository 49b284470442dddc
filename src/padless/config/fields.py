"""Dataclass fields that hold a config key's help text, allowed values, and whether a resume may change it."""

import copy
import math
from dataclasses import InitVar, dataclass, field, fields, is_dataclass
from enum import Enum
from typing import Any, ClassVar

from padless.errors import UserError


class Resume(Enum):
    """Whether a config key may be changed when a run resumes from a checkpoint, and on what condition.

    A key that declares no such rule has the rule of its config section.
    """

    FREE = "can change on resume"  # the key affects speed, memory, reporting or the run's length
    SAME_DATA = "can change on resume if the tokenised training data stays the same"
    SAME_FILES = "can change on resume if it points to identical files"
    BRANCH = "needs a new run, which may start from a checkpoint"  # the default: it changes the objective
    NEVER = "needs a new run from step 0"  # the key changes what the checkpoint's tensors mean


def setting(
    default: Any, *, help: str = "", resume: Resume | None = None, in_repr: bool = True, **metadata: Any
) -> Any:
    """Declare a config key as a dataclass field. A list or dict default is copied for each instance."""
    metadata |= {"help": help, "resume": resume}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), repr=in_repr, metadata=metadata)
    return field(default=default, repr=in_repr, metadata=metadata)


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
        return (at_least is None or value >= at_least) and (
            -math.inf if above is None else above
        ) < value < below

    bounds = {"at least": at_least, "above": above, "below": below}
    allowed = " and ".join(f"{words} {x}" for words, x in bounds.items() if x not in (None, math.inf))
    return setting(default, help=help, resume=resume, is_allowed=is_allowed, allowed=allowed or "finite")


def section(schema: type, *, resume: Resume | None = None) -> Any:
    """Declare a nested config section. `resume` says whether its keys may, by default, change on a resume."""
    return field(default_factory=schema, metadata={"resume": resume})


@dataclass
class LocatedSection:
    """A config section that can appear at several places in the config, and knows its own dotted path.

    `RewardConfig`, for example, is both `reward` and `data.sources.<name>.reward`. Error messages call
    `key()` to show a field's name as the user has to type it.
    """

    USUAL_LOCATION: ClassVar[str]  # the section's top-level name, such as `reward`
    # An InitVar, so that `dataclasses.replace` keeps it but OmegaConf, `repr` and `==` ignore it.
    location: InitVar[str] = field(default="", kw_only=True)

    def __post_init__(self, location: str) -> None:
        vars(self)["location"] = location

    def key(self, name: str) -> str:
        """Return the full config key of the field `name`, such as `data.sources.math.reward.path`."""
        return f"{vars(self)['location'] or self.USUAL_LOCATION}.{name}"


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
