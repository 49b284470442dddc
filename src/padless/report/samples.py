"""A few rows of a run's samples, found by seeking: those files can hold gigabytes."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from padless.logging.files import EVAL_SAMPLES, SAMPLES, logged_row

Sample = dict[str, Any]
TASKS_SHOWN = 3


def last_rows(path: Path, count: int) -> list[Sample]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        size, window = path.stat().st_size, 4096
        while len(rows := list(_rows_from(file, max(size - window, 0)))) < count and window < size:
            window *= 4
    return rows[-count:]


def episodes_to_show(folder: Path) -> dict[str, list[Sample]]:
    """By heading: the same tasks in the first and the last evaluation, or else some of the last step's."""
    held_out = last_rows(folder / EVAL_SAMPLES, 1)
    last = held_out or last_rows(folder / SAMPLES, 1)
    if not last or "messages" not in last[0]:
        return {}
    path = folder / (EVAL_SAMPLES if held_out else SAMPLES)
    with path.open("rb") as file:
        steps = {last[0]["step"], next(_rows_from(file, 0))["step"]} if held_out else {last[0]["step"]}
        return {
            f"{'Held out, step' if held_out else 'Step'} {step}": _first_tasks(
                file, path.stat().st_size, step
            )
            for step in sorted(steps)
        }


def _first_tasks(file: IO[bytes], size: int, step: int) -> list[Sample]:
    """One episode of each of the step's first tasks. Steps only rise within a file."""

    def step_at(offset: int) -> int:
        return next((row["step"] for row in _rows_from(file, offset)), step)

    start = bisect_left(range(size), step, key=step_at)
    tasks: dict[Any, Sample] = {}
    for row in takewhile(lambda row: row["step"] == step, _rows_from(file, start)):
        tasks.setdefault(row.get("index"), row)
        if len(tasks) == TASKS_SHOWN:
            break
    return list(tasks.values())


def _rows_from(file: IO[bytes], offset: int) -> Iterator[Sample]:
    """The undamaged lines that start at or after `offset`."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return filter(None, map(logged_row, file))
