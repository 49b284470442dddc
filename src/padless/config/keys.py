"""Looks up a config dataclass's keys: their help, allowed values, and whether a resume may change them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, get_type_hints

from padless.config.fields import Resume
from padless.config.model import TeacherConfig
from padless.config.run import RunConfig
from padless.config.sources import SOURCES


@dataclass(frozen=True)
class ConfigKey:
    """One settable key of a schema. `help` and `allowed` are empty if its field does not state them."""

    name: str  # dotted, as in `optimizer.lr`
    type: Any
    help: str
    allowed: str


def iter_keys(schema: type, prefix: str = "") -> Iterator[ConfigKey]:
    """Yield every key of `schema` and of its nested sections, in the order of their fields."""
    for name, field_type in _field_types(schema).items():
        if _is_section(field_type):
            yield from iter_keys(field_type, f"{prefix}{name}.")
        else:
            metadata = _metadata(schema, name)
            yield ConfigKey(prefix + name, field_type, metadata.get("help", ""), metadata.get("allowed", ""))


def has_key(schema: type, key: str) -> bool:
    """Return whether `key` names a field or a section of `schema`, or lies inside a list or a dict field."""
    field_type: Any = schema
    for name in re.split(r"[.\[]", key):
        if not _is_section(field_type):
            return field_type not in (bool, int, float, str)
        if name not in _field_types(field_type):
            return False
        field_type = _field_types(field_type)[name]
    return True


def resume_policy(schema: type, key: str) -> Resume:
    """Return whether the config key `key` can change on a resume. A field's rule overrides its section's."""
    if key.startswith(f"{SOURCES}."):
        # `data.sources.<name>.reward.x` has the policy of `reward.x`, and likewise for `env`.
        inside_source = key.split(".")[3:]
        if inside_source[:1] in (["weight"], ["reward"], ["env"]):
            return resume_policy(RunConfig, ".".join(inside_source))

    path = key.split(".")
    top_level = _field_types(schema).get(path[0])
    is_teacher = _is_section(top_level) and issubclass(top_level, TeacherConfig)  # type: ignore[arg-type]
    if path[0] not in _field_types(RunConfig) and not is_teacher:
        # A section that a recipe adds may reuse ModelConfig, say, but a resume would not compare its files.
        # So ignore the policies of its fields.
        path = path[:1]

    policy = Resume.BRANCH
    for name in path:
        if not _is_section(schema) or name not in _field_types(schema):
            break
        policy = _metadata(schema, name).get("resume") or policy
        schema = _field_types(schema)[name]
    return policy


def _is_section(field_type: Any) -> bool:
    return isinstance(field_type, type) and is_dataclass(field_type)


@cache
def _field_types(schema: type) -> dict[str, Any]:
    hints = get_type_hints(schema)
    return {spec.name: hints[spec.name] for spec in fields(schema)}


def _metadata(schema: type, name: str) -> Mapping[str, Any]:
    """Return a config field's metadata, such as its help text.

    If a subclass redefines the field, it inherits the help text and the rule on changing the key at a resume.
    """
    inherited: dict[str, Any] = {}
    for base in reversed(schema.__mro__):
        if spec := getattr(base, "__dataclass_fields__", {}).get(name):
            inherited = {key: inherited[key] for key in ("help", "resume") if key in inherited}
            inherited |= {key: value for key, value in spec.metadata.items() if value}
    return inherited
