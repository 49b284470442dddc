"""The columns that an evaluation set takes over from the training data."""

from dataclasses import replace

from padless.config import DataConfig
from padless.config.parts import Part
from padless.data.columns import asked_names, nested_field, template_fields
from padless.data.load import sources_of
from padless.data.rows import RowError, plain_name
from padless.errors import UserError


def with_inherited_columns(part: Part) -> DataConfig:
    """The set's settings, with each inherited column that it has and puts to no other use."""
    data = part.data
    used = asked_names(data) | template_fields(data)
    ignored = [
        *data.ignore_columns,
        *(name for name in part.inherited_ignored if plain_name(name) not in used),
    ]
    taken = {*map(plain_name, ignored), *(plain_name(name) for name in vars(data.columns).values() if name)}
    offered = {role: name for role, name in part.inherited_columns.items() if plain_name(name) not in taken}

    def with_columns(columns: dict[str, str]) -> DataConfig:
        return replace(data, columns=replace(data.columns, **columns), ignore_columns=ignored)

    # A table's header is found by the names that are asked for.
    absent = _absent(with_columns(offered), set(map(plain_name, offered.values()))) if offered else set()
    return with_columns({role: name for role, name in offered.items() if plain_name(name) not in absent})


def _absent(data: DataConfig, names: set[str]) -> set[str]:
    """Those of the columns that no held-out row has."""
    if not (source := sources_of(data)[1]):
        return names
    try:
        for _, row in source.read():
            names = names - set(map(plain_name, row))
            names = {name for name in names if "." not in name or nested_field(row, name) is None}
            if not names:
                break
    except RowError as error:
        raise UserError(f"{source.name}, {source.unit} {error.number}: {error}") from error
    return names
