"""Finds run folders and reads their metrics and samples, whether the runs have finished or not."""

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
from padless.logging.thumbnails import NUM_EPISODES_SHOWN, NUM_SAMPLES_SHOWN, Sample
from padless.report.layout_picture import LayoutPicture

OUTPUT_FOLDERS = ("checkpoints", "model", "thumbnails", "wandb")  # a run's own, which hold no other runs
IGNORED_OVERRIDES = ("hydra.", "hydra/", "checkpoint.resume=")  # these say nothing about what was trained
# Maps the status in `run.json` to its label in the report. A killed run's status stays "running".
STATUS_LABELS = {"failed": "failed", "stopped": "stopped", "running": "unfinished"}


@dataclass(frozen=True)
class LoggedRun:
    """What a report knows about one run, read from the run's folder."""

    folder: Path
    recipe: str
    overrides: list[str]
    layout: str
    picture: LayoutPicture
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    samples: list[Sample]  # the last few
    label: str = ""  # what sets this run apart from the others in the report
    status: str = ""  # one of `STATUS_LABELS`, or empty if the run finished or recorded no status
    notes: list[str] = field(default_factory=list)  # why the run failed, and which of its files are damaged
    episodes: dict[str, list[Sample]] = field(default_factory=dict)  # by heading; only with an environment
    config: dict[str, Any] = field(default_factory=dict)
    by_reward: bool = True  # false if the run only logs its reward, as distillation does
    exportable: History | None = None  # the metrics of the steps that may have been exported as `model/`
    held_out_rows: dict[str, str] = field(default_factory=dict)  # a digest of each evaluation set's rows
    comparable_from: int = 0  # the first step after a resume last changed how the run is evaluated

    @cached_property
    def logged(self) -> dict[str, dict[int, float]]:
        """Every metric's values by step, including NaN and infinity."""
        logged: dict[str, dict[int, float]] = {}
        for line in self.metrics:
            for key, value in line.items():
                logged.setdefault(key, {})[line["step"]] = value
        return logged

    @cached_property
    def headline(self) -> Headline | None:
        """The run's main metric: a held-out one if it has any, or else a training one."""
        best = self.config.get("checkpoint", {}).get("best")
        lines = self.exportable or self.metrics
        return held_out_headline(lines, best, self.by_reward) or training_headline(self.metrics)

    def series(self, key: str) -> dict[int, float]:
        """Return a metric's finite values by step."""
        return {step: value for step, value in self.logged.get(key, {}).items() if math.isfinite(value)}


def find_runs(folders: list[Path]) -> list[LoggedRun]:
    """Read every run in or under the folders, and give each a distinct label."""
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
    found = dict.fromkeys(run for folder in folders for run in _find_run_folders(folder.resolve()))
    if not found:
        searched = ", ".join(map(str, folders))
        raise UserError(f"No runs in or under {searched}. A run's folder is one that holds metrics.jsonl.")
    return _add_labels([_read_run(folder) for folder in found])


def shared_overrides(runs: list[LoggedRun]) -> list[str]:
    """Return the overrides that all runs have in common."""
    return [override for override in runs[0].overrides if all(override in run.overrides for run in runs)]


def _find_run_folders(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        if "metrics.jsonl" in files or "run.json" in files:
            yield Path(folder)
            subfolders[:] = [name for name in subfolders if name not in OUTPUT_FOLDERS]
        # A Hydra sweep numbers its run folders, so sort them as numbers: 2 before 10.
        subfolders.sort(key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


def _read_run(folder: Path) -> LoggedRun:
    notes = []
    try:
        metadata = read_run_metadata(folder / "run.json")
    except ValueError as error:
        metadata = upgrade_run_metadata({})
        notes.append(f"run.json is damaged ({error}), so only the logs are shown")
    if metadata.get("status") == "failed" and metadata.get("error"):
        notes.append(str(metadata["error"]))

    rows = [parse_log_line(line) for line in _read_complete_lines(folder / "metrics.jsonl")]
    if damaged := [number for number, row in enumerate(rows, 1) if not row]:
        notes.append(f"metrics.jsonl: {describe_damaged_lines(damaged)}")
    history = [{key: x for key, x in row.items() if isinstance(x, int | float)} for row in rows if row]
    return LoggedRun(
        folder=folder,
        recipe=metadata.get("recipe") or "",
        overrides=[text for text in metadata["overrides"] or [] if not text.startswith(IGNORED_OVERRIDES)],
        layout=metadata.get("layout") or "",
        picture=metadata.get("picture") or {},
        metrics=history,
        samples=read_last_rows(folder / SAMPLES, NUM_SAMPLES_SHOWN),
        status=STATUS_LABELS.get(metadata.get("status", ""), ""),
        notes=notes,
        episodes=read_episodes(folder),
        config=metadata.get("config") or {},
        by_reward=metadata["judged_by_reward"],
        exportable=exportable_steps(folder, metadata, history),
        held_out_rows=metadata["held_out_rows"] or {},
        comparable_from=metadata["comparable_from"],
    )


def _read_complete_lines(path: Path) -> Iterator[bytes]:
    """Yield a log's lines, without the half-written last one that a running or killed run may leave."""
    if path.is_file():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n") or parse_log_line(line))


def _add_labels(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Label each run with its recipe and overrides where they differ, and with its folder if need be."""
    shared = shared_overrides(runs)
    same_recipe = len({run.recipe for run in runs}) == 1
    labels = []
    for run in runs:
        words = [override for override in run.overrides if override not in shared]
        labels.append(" ".join(words if same_recipe else [run.recipe, *words]).strip())

    counts = Counter(labels)
    root = Path(os.path.commonpath([run.folder.parent for run in runs]))
    labelled = []
    for run, label in zip(runs, labels):
        if not label or counts[label] > 1:
            label = f"{label} {run.folder.relative_to(root)}/".strip()
        labelled.append(replace(run, label=label))
    return labelled


def read_last_rows(path: Path, count: int) -> list[Sample]:
    """Return the last `count` rows of a JSONL file. Only the end is read, since it can be gigabytes."""
    if not path.is_file():
        return []
    size, window = path.stat().st_size, 4096
    with path.open("rb") as file:
        while True:
            rows = list(_read_rows_from(file, max(size - window, 0)))
            if len(rows) >= count or window >= size:
                return rows[-count:]
            window *= 4


def read_episodes(folder: Path) -> dict[str, list[Sample]]:
    """Return the episodes to show for a run, by heading. A run without an environment has none.

    These are episodes of the same few dataset rows in the first and the last evaluation. A run without
    evaluations shows a few from its last training step.
    """
    last_eval = read_last_rows(folder / EVAL_SAMPLES, 1)
    last = last_eval or read_last_rows(folder / SAMPLES, 1)
    if not last or "messages" not in last[0]:
        return {}
    path, heading = (folder / EVAL_SAMPLES, "Held out, step") if last_eval else (folder / SAMPLES, "Step")
    with path.open("rb") as file:
        steps = {last[0]["step"]}
        if last_eval:
            steps.add(next(_read_rows_from(file, 0))["step"])
        size = path.stat().st_size
        return {f"{heading} {step}": _read_first_tasks(file, size, step) for step in sorted(steps)}


def _read_first_tasks(file: IO[bytes], size: int, step: int) -> list[Sample]:
    """Return one episode for each of the first few dataset rows that `file` logs at `step`.

    The file is sorted by step, so the step is found by binary search.
    """

    def step_at(offset: int) -> int:
        return next((row["step"] for row in _read_rows_from(file, offset)), step)

    start = bisect_left(range(size), step, key=step_at)
    tasks: dict[Any, Sample] = {}
    for row in takewhile(lambda row: row["step"] == step, _read_rows_from(file, start)):
        tasks.setdefault(row.get("index"), row)
        if len(tasks) == NUM_EPISODES_SHOWN:
            break
    return list(tasks.values())


def _read_rows_from(file: IO[bytes], offset: int) -> Iterator[Sample]:
    """Yield the undamaged rows that start at or after the byte `offset`."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return filter(None, map(parse_log_line, file))
