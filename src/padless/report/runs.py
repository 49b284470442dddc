"""Finding runs' folders and reading them, finished or not."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from padless.config.headline import Headline, History, held_out_headline, training_headline
from padless.errors import UserError
from padless.logging.files import SAMPLES, damaged_lines, logged_row, read_facts
from padless.logging.outcome import exportable_steps
from padless.report.samples import Sample, episodes_to_show, last_rows

SAMPLES_SHOWN = 4
OUTPUTS = ("checkpoints", "model", "wandb")  # a run's own subfolders, which hold no other runs
NOT_SETTINGS = ("hydra.", "hydra/", "checkpoint.resume=")
# A run that was killed outright still says that it is running.
MARKS = {"failed": "failed", "stopped": "stopped", "running": "unfinished"}

# Layout -> microbatches -> rows -> [kind, count] stretches.
Picture = dict[str, list[list[list[Any]]]]


@dataclass(frozen=True)
class LoggedRun:
    folder: Path
    recipe: str
    overrides: list[str]
    layout: str
    picture: Picture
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
        facts = read_facts(folder / "run.json")
        notes = [str(facts["error"])] if facts.get("status") == "failed" and facts.get("error") else []
    except ValueError as error:
        facts, notes = {}, [f"run.json is damaged ({error}), so only the logs are shown"]
    metrics = [logged_row(line) for line in _lines(folder / "metrics.jsonl")]
    if damaged := [number for number, row in enumerate(metrics, 1) if not row]:
        notes.append(f"metrics.jsonl: {damaged_lines(damaged)}")
    history = [{key: x for key, x in row.items() if isinstance(x, int | float)} for row in metrics if row]
    return LoggedRun(
        folder=folder,
        recipe=facts.get("recipe") or "",
        overrides=[each for each in facts.get("overrides") or [] if not each.startswith(NOT_SETTINGS)],
        layout=facts.get("layout") or "",
        picture=facts.get("picture") or {},
        metrics=history,
        samples=last_rows(folder / SAMPLES, SAMPLES_SHOWN),
        status=MARKS.get(facts.get("status", ""), ""),
        notes=notes,
        episodes=episodes_to_show(folder),
        config=facts.get("config") or {},
        by_reward=facts.get("judged_by_reward", True),
        exportable=exportable_steps(folder, facts, history),
        held_out_rows=facts.get("held_out_rows") or {},
        comparable_from=facts.get("comparable_from", 0),
    )


def _lines(path: Path) -> Iterator[bytes]:
    """A run that is alive, or was killed, may end in half a line."""
    if path.is_file():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n") or logged_row(line))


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
