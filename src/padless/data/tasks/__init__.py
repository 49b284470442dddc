"""The built-in tasks' rows, generated from a seed.

A task's held-out rows are the same for every seed, so that runs compare, and never occur in training.
"""

import hashlib
import json

from padless.batch import Kind
from padless.data.rows import Row, Source
from padless.data.tasks.calculator import calculator_rows
from padless.data.tasks.cities import cities_rows
from padless.data.tasks.drawers import drawers_rows

_TASKS = {"cities": cities_rows, "drawers": drawers_rows, "calculator": calculator_rows}


def task_sources(name: str, kind: Kind, size: int, seed: int) -> tuple[Source, Source]:
    train, held_out = _TASKS[name](kind, size, seed)
    return _source(name, train), _source(f"held-out {name}", held_out)


def _source(name: str, rows: list[Row]) -> Source:
    return Source(
        name, hashlib.sha256(json.dumps(rows).encode()).hexdigest(), lambda: enumerate(rows, 1), "row"
    )
