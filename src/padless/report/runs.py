"""Finding runs' folders and reading them, finished or not."""

import json
import math
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.errors import UserError

FORMAT = 1
SAMPLES_SHOWN = 4
OUTPUTS = ("checkpoints", "model", "wandb")  # a run's own subfolders, which hold no other runs

# Layout -> microbatches -> rows -> [kind, count] stretches.
Picture = dict[str, list[list[list[Any]]]]


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: str
    overrides: list[str]
    layout: str
    picture: Picture
    metrics: list[dict[str, Any]]
    samples: list[dict[str, Any]]  # the last few
    label: str = ""  # what sets it apart from the runs found with it

    def series(self, key: str) -> dict[int, float]:
        """A metric's finite values by step."""
        return {
            line["step"]: line[key]
            for line in self.metrics
            if isinstance(line.get(key), int | float) and math.isfinite(line[key])
        }


def find_runs(folders: list[Path]) -> list[Run]:
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
    found = dict.fromkeys(run for folder in folders for run in _run_folders(folder.resolve()))
    if not found:
        places = ", ".join(map(str, folders))
        raise UserError(f"No runs in or under {places}. A run's folder holds metrics.jsonl.")
    return _labelled([_read_run(folder) for folder in found])


def shared_overrides(runs: list[Run]) -> list[str]:
    return [override for override in runs[0].overrides if all(override in run.overrides for run in runs)]


def _run_folders(root: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(root):
        if "metrics.jsonl" in files or "run.json" in files:
            yield Path(folder)
            subfolders[:] = [name for name in subfolders if name not in OUTPUTS]
        subfolders.sort(key=lambda name: (int(name) if name.isdecimal() else math.inf, name))  # job 2, job 10


def _read_run(folder: Path) -> Run:
    facts: dict[str, Any] = {"format": FORMAT}
    with suppress(FileNotFoundError, ValueError):  # not written yet, or torn by a kill
        facts = json.loads((folder / "run.json").read_bytes())
    if not isinstance(facts, dict) or facts.get("format") != FORMAT:
        raise UserError(f"{folder / 'run.json'} is not in the format of this version of padless.")
    return Run(
        folder=folder,
        recipe=facts.get("recipe") or "",
        overrides=[
            override for override in facts.get("overrides") or [] if not override.startswith("hydra.")
        ],
        layout=facts.get("layout") or "",
        picture=facts.get("picture") or {},
        metrics=_read_lines(folder / "metrics.jsonl"),
        samples=_read_lines(folder / "samples.jsonl", last=SAMPLES_SHOWN),
    )


def _read_lines(path: Path, last: int | None = None) -> list[dict[str, Any]]:
    if not path.is_file():
        return []
    rows = []
    with path.open("rb") as file:
        for line in deque(file, maxlen=last):
            with suppress(ValueError):  # a run that is alive, or was killed, may end in half a line
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


def _labelled(runs: list[Run]) -> list[Run]:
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
