"""A few rows of a run's samples, found by seeking: those files can hold gigabytes."""

import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from padless.checkpoints.migrate import upgrade_run_metadata
from padless.errors import UserError
from padless.logging.files import (
    EVAL_SAMPLES,
    SAMPLES,
    describe_damaged_lines,
    parse_log_line,
    read_run_metadata,
)
from padless.logging.headline import Headline, History, exportable_steps, held_out_headline, training_headline

Sample = dict[str, Any]
TASKS_SHOWN = 3


def read_last_rows(path: Path, count: int) -> list[Sample]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        size, window = path.stat().st_size, 4096
        while len(rows := list(_rows_from(file, max(size - window, 0)))) < count and window < size:
            window *= 4
    return rows[-count:]


def read_episodes(folder: Path) -> dict[str, list[Sample]]:
    """By heading: the same tasks in the first and the last evaluation, or else some of the last step's."""
    held_out = read_last_rows(folder / EVAL_SAMPLES, 1)
    last = held_out or read_last_rows(folder / SAMPLES, 1)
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
    return filter(None, map(parse_log_line, file))


# MERGED: Finding runs' folders and reading them, finished or not.

SAMPLES_SHOWN = 4
OUTPUTS = ("checkpoints", "model", "wandb")  # a run's own subfolders, which hold no other runs
NOT_SETTINGS = ("hydra.", "hydra/", "checkpoint.resume=")
# A run that was killed outright still says that it is running.
MARKS = {"failed": "failed", "stopped": "stopped", "running": "unfinished"}

# Layout -> microbatches -> rows -> [kind, count] stretches.
LayoutPicture = dict[str, list[list[list[Any]]]]


@dataclass(frozen=True)
class LoggedRun:
    folder: Path
    recipe: str
    overrides: list[str]
    layout: str
    picture: LayoutPicture
    metrics: list[dict[str, Any]]
    samples: list[Sample]  # the last few
    label: str = ""  # what sets it apart from the runs found with it
    status: str = ""  # one of `MARKS`, unless it finished or does not say
    notes: list[str] = field(default_factory=list)  # why it failed, and which of its files are damaged
    episodes: dict[str, list[Sample]] = field(default_factory=dict)  # by heading, under an environment
    config: dict[str, Any] = field(default_factory=dict)
    by_reward: bool = True
    exportable: History | None = None  # the figures of the steps that may be `model/`, if not all may
    held_out_rows: dict[str, str] = field(default_factory=dict)  # a digest for each set, if it is recorded
    comparable_from: int = 0  # the first step since a resume last changed the evaluation

    @cached_property
    def logged(self) -> dict[str, dict[int, float]]:
        """Every metric's values by step, finite or not."""
        logged: dict[str, dict[int, float]] = {}
        for line in self.metrics:
            for key, value in line.items():
                logged.setdefault(key, {})[line["step"]] = value
        return logged

    @cached_property
    def headline(self) -> Headline | None:
        best = self.config.get("checkpoint", {}).get("best")
        lines = self.exportable or self.metrics
        return held_out_headline(lines, best, self.by_reward) or training_headline(self.metrics)

    def series(self, key: str) -> dict[int, float]:
        """A metric's finite values by step."""
        return {step: value for step, value in self.logged.get(key, {}).items() if math.isfinite(value)}


def find_runs(folders: list[Path]) -> list[LoggedRun]:
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
    found = dict.fromkeys(run for folder in folders for run in _run_folders(folder.resolve()))
    if not found:
        places = ", ".join(map(str, folders))
        raise UserError(f"No runs in or under {places}. A run's folder holds metrics.jsonl.")
    return _labelled([_read_run(folder) for folder in found])


def shared_overrides(runs: list[LoggedRun]) -> list[str]:
    return [override for override in runs[0].overrides if all(override in run.overrides for run in runs)]


def _run_folders(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        if "metrics.jsonl" in files or "run.json" in files:
            yield Path(folder)
            subfolders[:] = [name for name in subfolders if name not in OUTPUTS]
        subfolders.sort(key=lambda name: (int(name) if name.isdecimal() else math.inf, name))  # job 2, job 10


def _read_run(folder: Path) -> LoggedRun:
    try:
        facts = read_run_metadata(folder / "run.json")
        notes = [str(facts["error"])] if facts.get("status") == "failed" and facts.get("error") else []
    except ValueError as error:
        facts, notes = (
            upgrade_run_metadata({}),
            [f"run.json is damaged ({error}), so only the logs are shown"],
        )
    metrics = [parse_log_line(line) for line in _lines(folder / "metrics.jsonl")]
    if damaged := [number for number, row in enumerate(metrics, 1) if not row]:
        notes.append(f"metrics.jsonl: {describe_damaged_lines(damaged)}")
    history = [{key: x for key, x in row.items() if isinstance(x, int | float)} for row in metrics if row]
    return LoggedRun(
        folder=folder,
        recipe=facts.get("recipe") or "",
        overrides=[each for each in facts["overrides"] if not each.startswith(NOT_SETTINGS)],
        layout=facts.get("layout") or "",
        picture=facts.get("picture") or {},
        metrics=history,
        samples=read_last_rows(folder / SAMPLES, SAMPLES_SHOWN),
        status=MARKS.get(facts.get("status", ""), ""),
        notes=notes,
        episodes=read_episodes(folder),
        config=facts.get("config") or {},
        by_reward=facts["judged_by_reward"],
        exportable=exportable_steps(folder, facts, history),
        held_out_rows=facts["held_out_rows"] or {},
        comparable_from=facts["comparable_from"],
    )


def _lines(path: Path) -> Iterator[bytes]:
    """A run that is alive, or was killed, may end in half a line."""
    if path.is_file():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n") or parse_log_line(line))


def _labelled(runs: list[LoggedRun]) -> list[LoggedRun]:
    shared = shared_overrides(runs)
    one_recipe = len({run.recipe for run in runs}) == 1
    labels = []
    for run in runs:
        own = [override for override in run.overrides if override not in shared]
        labels.append(" ".join(own if one_recipe else [run.recipe, *own]).strip())
    uses = Counter(labels)
    root = Path(os.path.commonpath([run.folder.parent for run in runs]))
    return [
        replace(
            run,
            label=label if label and uses[label] == 1 else f"{label} {run.folder.relative_to(root)}/".strip(),
        )
        for run, label in zip(runs, labels)
    ]
